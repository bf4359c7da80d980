// The page of an episode: the player, with controls to go to its neighbours, label it and compare it.
import { box, button, choice, el, fill, muted, store, stored, whenChanged } from "./common.js";
import { comparisonIn, pairState } from "./compare.js";
import { fullName, widthOf } from "./keys.js";
import { currentState, go, inOrder, lastShown, remember } from "./navigation.js";
import { number, signed } from "./numbers.js";
import { Player } from "./player.js";
import { ServedEpisode } from "./served.js";
import { ask, isAborted, route } from "./server.js";

// In the URL, this stands for the episode's default camera.
const USUAL = "-";

/** The camera that a state names, or else the one last chosen for its recording. Undefined means the default camera. */
export function cameraOf(root, { rec = "", camera = stored(`camera ${root} ${rec}`) }) {
  return camera && camera !== USUAL ? camera : undefined;
}

export function episodeView(state, contents) {
  const { rec, id, rec2, id2, where, sort, page, columns, show, why } = state;
  const viewpoint = cameraOf(contents.root, state);
  const addresses = [{ rec, id, viewpoint }, ...(id2 ? [{ rec: rec2, id: id2, viewpoint }] : [])];
  const pairAddress = { rec, id, rec2, id2, viewpoint };
  const isPair = Boolean(state.a && id2);
  // Labels go to the first episode, except in a comparison's pair, where B is the one being judged.
  const labelledSide = Number(isPair);
  // The state of the page that this episode was opened from.
  const origin = isPair
    ? { view: "compare", ...comparisonIn(state) }
    : { view: "episodes", rec, where, sort, page, columns, show, why };
  const player = new Player(state);
  const [neighbourBar, cameraBar, compareBar] = [box("bar"), box("bar push"), box("bar")];
  const [reason, differenceNote] = [el("span"), el("span")];
  fill(
    player.tools,
    button(isPair ? "‹ Comparison" : "‹ Episodes", () => inOrder(back), { title: "Escape" }),
    neighbourBar,
    reason,
    differenceNote,
    cameraBar,
    compareBar,
  );
  let [neighbours, labeller, versions, urlStep] = [null, null, null, state.step];
  if (state.scene) player.showInstead(muted(el("progress"), " Building the scene…"));

  /** Opens an episode, and keeps the user's choice of plots, camera and 3D view. */
  function open(changes) {
    const { keys, looks, camera, scene } = currentState();
    go({ ...origin, view: "episode", rec, keys, looks, camera, scene, ...changes });
  }

  /** Shows the failure of a secondary request in `node`, so that the episode itself stays on the page. */
  const showErrorIn = (promise, node) => promise.catch((error) => isAborted(error) || fill(node, muted(error.message)));
  const settledNeighbours = () => neighbours?.catch(() => null);

  async function turn(stride) {
    const other = (await settledNeighbours())?.[stride > 0 ? "next" : "previous"];
    if (player.isLeft || !other) return;
    if (isPair) return open(pairState(state, other));
    const partner = id2 && (await ask("partner", { ...pairAddress, successor: other }));
    open({ id: other, ...(partner && { rec2, id2: partner }) });
  }

  async function back() {
    const place = isPair ? null : await settledNeighbours();
    if (player.isLeft) return;
    go(Number.isInteger(place?.at) ? { ...origin, page: Math.floor(place.at / place.pageRows) || undefined } : origin);
  }

  async function neighboursOfPair() {
    const { pairs, report } = await ask("comparison", comparisonIn(state));
    const at = pairs.findIndex((pair) => pair.a === id && pair.b === id2);
    if (at < 0) return { at: null };
    const { valueA, valueB, difference } = pairs[at];
    fill(reason, `${report.on}: ${number(valueA)} → ${number(valueB)} (${signed(difference)})`);
    return { at, matching: pairs.length, previous: pairs[at - 1], next: pairs[at + 1] };
  }

  // The neighbours are fetched once, so that Next still works after a label takes the episode out of the selection.
  async function drawNeighbours() {
    neighbours = isPair ? neighboursOfPair() : ask("neighbours", { rec, id, where, sort });
    neighbours.catch(() => (neighbours = null));
    const { at, matching, previous, next, pageRows } = await neighbours;
    if (lastShown.id === id && pageRows) lastShown.row = at % pageRows;
    const arrow = (label, stride, other) =>
      button(label, () => inOrder(() => turn(stride)), { disabled: !other, title: stride > 0 ? "J" : "K" });
    fill(
      neighbourBar,
      at !== null && [
        arrow("Previous", -1, previous),
        muted(`${number(at + 1)} of ${number(matching)}`),
        arrow("Next", 1, next),
      ],
    );
  }

  async function drawOffers() {
    fill(
      compareBar,
      button("Compare…", () => go({ ...origin, rec2: rec, id2: id })),
    );
    const offers = await ask("offers", { rec, id });
    const title = (offer) =>
      `${offer.run} #${offer.number}, training step ${number(offer.global_step)}, return ${number(offer.total_reward)}`;
    const options = [
      ["", `Compare with the same start (${offers.length})`],
      ...offers.map((offer, index) => [index, title(offer)]),
    ];
    const compareWith = (index) => open({ id, rec2: offers[index].rec, id2: offers[index].id, step: player.step });
    if (offers.length) compareBar.prepend(choice("Compare with the same start", options, "", compareWith));
  }

  /** An element that says where the two episodes first differ. `lone` lists the keys that only one of them has. */
  function describeDifference({ isComparable, shifts, lone, step, key, entry }) {
    const [side] = player.sides;
    if (key) {
      const name = fullName(side.steps.keys.get(key), Math.floor(entry / widthOf(side.steps.keys.get(key))));
      const text = `They first differ at step ${number(step)}, in ${name}`;
      return button(text, () => side.goTo(key, entry, step), { className: "link" });
    }
    if (!shifts) {
      const text = "One was joined late and counts its steps from there, so equal steps are not equal times.";
      return el("span", { className: "alarm" }, text);
    }
    if (!isComparable) return muted("They have no key in common to compare.");
    const rest = lone.length ? ` Only one has ${lone.join(", ")}.` : "";
    return muted(`They are the same in every step and key that both have.${rest}`);
  }

  function drawCameraBar(episodes) {
    const { viewpoints } = episodes[0];
    if (!episodes.every((episode) => episode.viewpoints.length)) return;
    if (!state.camera) remember({ camera: viewpoint ?? USUAL });
    const reopen = (changes) => open({ id, rec2, id2, step: currentState().step, ...changes });
    const choose = (camera) => {
      reopen({ camera: camera || USUAL });
      store(`camera ${contents.root} ${rec}`, camera);
    };
    const options = [["", "Usual camera"], ...viewpoints.map((name) => [name, `Camera: ${name}`])];
    const modes = [
      button("Pictures", () => reopen({ scene: undefined }), { ariaPressed: String(!state.scene) }),
      button("3D", () => reopen({ scene: 1 }), { ariaPressed: String(Boolean(state.scene)) }),
    ];
    fill(
      cameraBar,
      !state.scene && choice("Camera", options, viewpoints.includes(viewpoint) ? viewpoint : "", choose),
      box("segments", modes),
    );
  }

  async function drawScene(episodes) {
    const address = { rec, id, rec2, id2, dark: document.documentElement.dataset.theme === "dark" ? 1 : undefined };
    const roles = episodes.length > 1 ? ["Ghost: ", "Solid: "] : [""];
    const titles = episodes.map((about, index) =>
      el(
        "span",
        {},
        roles[index],
        el("b", {}, `${about.run} #${about.number}`),
        muted(` return ${number(about.total_reward)} · ${number(about.length)} steps · ${about.end}`),
      ),
    );
    try {
      await ask("scene", { ...address, prepare: 1 });
    } catch (error) {
      player.showInstead();
      throw error;
    }
    player.showInstead(box("bar", titles), el("iframe", { title: "3D", src: route("scene", address) }));
  }

  function showLabels(labels) {
    player.sides[labelledSide]?.showLabels(labels, labeller && ((name) => labeller.change("remove", name)));
  }

  async function load() {
    // Unless the URL has a step, the episode opens at the step that the filter or the sort order points to.
    const needsStartStep = !versions && state.step === undefined && (where || sort);
    const [pointedTo, divergence, ...episodes] = await Promise.all([
      needsStartStep ? ask("telling", { rec, id, where, sort }) : null,
      id2 && ask("difference", pairAddress),
      ...addresses.map((address) => ask("episode", address)),
    ]);
    if (pointedTo?.query) {
      player.startStep = pointedTo.step;
      const jump = () => player.jump(pointedTo.step);
      fill(reason, button(`${pointedTo.query} points to step ${number(pointedTo.step)}`, jump, { className: "link" }));
    }
    return {
      divergence,
      episodes: episodes.map((about, index) => ({ ...about, shift: divergence?.shifts?.[index] ?? 0 })),
    };
  }

  async function draw({ divergence, episodes }) {
    if (player.isLeft) return;
    const [isFirst, latest] = [!versions, episodes.map((episode) => episode.version).join()];
    if (isFirst) drawCameraBar(episodes);
    if (isFirst && id2 && !isPair)
      fill(
        compareBar,
        button("Stop comparing", () => open({ id, step: player.step })),
      );
    if (state.scene) {
      if (isFirst) await drawScene(episodes);
      versions = latest;
      return;
    }
    const showing =
      latest !== versions && player.show(episodes.map((about, index) => new ServedEpisode(addresses[index], about)));
    versions = latest;
    showLabels(episodes[labelledSide].labels);
    await showing;
    if (player.isLeft || !showing) return;
    if (id2) fill(differenceNote, describeDifference(divergence));
    else if (isFirst) showErrorIn(drawOffers(), el("span"));
  }

  const refresh = whenChanged(load, draw);
  const onUrlChange = () => {
    // The user has typed another step into the URL, or gone back to one.
    const { step, id: now } = currentState();
    if (now === id && step !== undefined && step !== urlStep)
      setTimeout(() => player.isLeft || player.jump(Number(step) || 0));
    urlStep = undefined;
  };
  const onTheme = () => {
    if (!state.scene) return;
    versions = null;
    refresh.forget();
    showErrorIn(refresh(), differenceNote);
  };
  addEventListener("popstate", onUrlChange);
  addEventListener("themechange", onTheme);
  Object.assign(lastShown, { rec, id, row: 0 });
  return {
    node: player.node,
    turn,
    back,
    update(_state, _contents, pageLabeller) {
      labeller = pageLabeller;
      labeller?.setSide(id2 ? "AB"[labelledSide] : "");
      if (!neighbours) showErrorIn(drawNeighbours(), neighbourBar);
      return refresh();
    },
    async labelTarget() {
      await settledNeighbours();
      return addresses[labelledSide];
    },
    onLabelled: (labels, labelledId) => labelledId === addresses[labelledSide].id && showLabels(labels),
    onKey: (event) => state.scene || player.onKey(event),
    leave() {
      removeEventListener("popstate", onUrlChange);
      removeEventListener("themechange", onTheme);
      labeller?.setSide("");
      player.leave();
    },
  };
}
