// The page of an episode: the player, with its neighbours in the selection, its labels and comparing.
import { box, button, choice, el, fill, muted, store, stored, whenChanged } from "./common.js";
import { comparisonIn, pairState } from "./compare.js";
import { fullName, widthOf } from "./keys.js";
import { currentState, go, inOrder, lastShown, remember } from "./navigation.js";
import { number, signed } from "./numbers.js";
import { Player } from "./player.js";
import { ServedEpisode } from "./served.js";
import { ask, isAborted, route } from "./server.js";

// In the URL, this stands for the camera that an episode has anyway.
const USUAL = "-";

/** The camera in a state, or else the one that was last chosen for its recording. The usual one has no name. */
export function cameraOf(root, { rec = "", camera = stored(`camera ${root} ${rec}`) }) {
  return camera && camera !== USUAL ? camera : undefined;
}

export function episodeView(state, contents) {
  const { rec, id, rec2, id2, where, sort } = state;
  const viewpoint = cameraOf(contents.root, state);
  const addresses = [{ rec, id, viewpoint }, ...(id2 ? [{ rec: rec2, id: id2, viewpoint }] : [])];
  const both = { rec, id, rec2, id2, viewpoint };
  const isPair = Boolean(state.a && id2);
  // Which side takes labels. Of a comparison's pair, it is B that is being judged.
  const labelled = Number(isPair);
  // The page that it was opened from.
  const origin = isPair
    ? { view: "compare", ...comparisonIn(state) }
    : {
        view: "episodes",
        rec,
        where,
        sort,
        page: state.page,
        columns: state.columns,
        show: state.show,
        why: state.why,
      };
  const player = new Player(state);
  const [turning, looking, comparing] = ["", "push", ""].map((name) => box(`bar ${name}`));
  const [reason, parting] = [el("span"), el("span")];
  fill(
    player.tools,
    button(isPair ? "‹ Comparison" : "‹ Episodes", () => inOrder(back), { title: "Escape" }),
    turning,
    reason,
    parting,
    looking,
    comparing,
  );
  let [neighbours, labeller, versions, urlStep] = [null, null, null, state.step];
  if (state.scene) player.showInstead(muted(el("progress"), " Building the scene…"));

  /** What the user has chosen to look at stays from one episode to the next. */
  function open(changes) {
    const { keys, looks, camera, scene } = currentState();
    go({ ...origin, view: "episode", rec, keys, looks, camera, scene, ...changes });
  }

  /** What is beside the episode may fail without it. */
  const aside = (promise, node) => promise.catch((error) => isAborted(error) || fill(node, muted(error.message)));
  const settledNeighbours = () => neighbours?.catch(() => null);

  async function turn(stride) {
    const other = (await settledNeighbours())?.[stride > 0 ? "next" : "previous"];
    if (player.isLeft || !other) return;
    if (isPair) return open(pairState(state, other));
    const partner = id2 && (await ask("partner", { ...both, successor: other }));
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
    fill(
      reason,
      `${report.on}: ${number(pairs[at].valueA)} → ${number(pairs[at].valueB)} (${signed(pairs[at].difference)})`,
    );
    return { at, matching: pairs.length, previous: pairs[at - 1], next: pairs[at + 1] };
  }

  // They are found once, so that Next still works after a label has taken the episode out of the selection.
  async function drawNeighbours() {
    neighbours = isPair ? neighboursOfPair() : ask("neighbours", { rec, id, where, sort });
    neighbours.catch(() => (neighbours = null));
    const { at, matching, previous, next, pageRows } = await neighbours;
    if (lastShown.id === id && pageRows) lastShown.row = at % pageRows;
    const arrow = (label, stride, other) =>
      button(label, () => inOrder(() => turn(stride)), { disabled: !other, title: stride > 0 ? "J" : "K" });
    fill(
      turning,
      at !== null && [
        arrow("Previous", -1, previous),
        muted(`${number(at + 1)} of ${number(matching)}`),
        arrow("Next", 1, next),
      ],
    );
  }

  async function drawOffers() {
    fill(
      comparing,
      button("Compare…", () => go({ ...origin, rec2: rec, id2: id })),
    );
    const offers = await ask("offers", { rec, id });
    const title = (each) =>
      `${each.run} #${each.number}, training step ${number(each.global_step)}, return ${number(each.total_reward)}`;
    const options = [
      ["", `Compare with the same start (${offers.length})`],
      ...offers.map((each, index) => [index, title(each)]),
    ];
    const compareWith = (index) => open({ id, rec2: offers[index].rec, id2: offers[index].id, step: player.step });
    if (offers.length) comparing.prepend(choice("Compare with the same start", options, "", compareWith));
  }

  function drawParting({ isComparable, shifts, lone, step, key, entry }) {
    const [side] = player.sides;
    if (key) {
      const name = fullName(side.steps.keys.get(key), Math.floor(entry / widthOf(side.steps.keys.get(key))));
      return fill(
        parting,
        button(`They first differ at step ${number(step)}, in ${name}`, () => side.goTo(key, entry, step), {
          className: "link",
        }),
      );
    }
    if (!shifts)
      return fill(
        parting,
        el(
          "span",
          { className: "alarm" },
          "One was joined late and counts its steps from there, so equal steps are not equal times.",
        ),
      );
    const rest = lone.length ? ` Only one has ${lone.join(", ")}.` : "";
    fill(
      parting,
      muted(
        isComparable
          ? `They are the same in every step and key that both have.${rest}`
          : "They have no key in common to compare.",
      ),
    );
  }

  function drawLooking(episodes) {
    const { viewpoints } = episodes[0];
    if (!episodes.every((each) => each.viewpoints.length)) return;
    if (!state.camera) remember({ camera: viewpoint ?? USUAL });
    const stay = (changes) => open({ id, rec2, id2, step: currentState().step, ...changes });
    const choose = (camera) => {
      stay({ camera: camera || USUAL });
      store(`camera ${contents.root} ${rec}`, camera);
    };
    const options = [["", "Usual camera"], ...viewpoints.map((name) => [name, `Camera: ${name}`])];
    const modes = [
      button("Pictures", () => stay({ scene: undefined }), { ariaPressed: String(!state.scene) }),
      button("3D", () => stay({ scene: 1 }), { ariaPressed: String(Boolean(state.scene)) }),
    ];
    fill(
      looking,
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
    player.sides[labelled]?.showLabels(labels, labeller && ((name) => labeller.change("remove", name)));
  }

  async function load() {
    const isAsked = !versions && state.step === undefined && (where || sort);
    const [telling, parted, ...episodes] = await Promise.all([
      isAsked ? ask("telling", { rec, id, where, sort }) : null,
      id2 && ask("difference", both),
      ...addresses.map((each) => ask("episode", each)),
    ]);
    if (telling?.query) {
      player.startStep = telling.step;
      fill(
        reason,
        button(`${telling.query} points to step ${number(telling.step)}`, () => player.jump(telling.step), {
          className: "link",
        }),
      );
    }
    return { parted, episodes: episodes.map((about, index) => ({ ...about, shift: parted?.shifts?.[index] ?? 0 })) };
  }

  async function draw({ parted, episodes }) {
    if (player.isLeft) return;
    const [isFirst, latest] = [!versions, episodes.map((each) => each.version).join()];
    if (isFirst) drawLooking(episodes);
    if (isFirst && id2 && !isPair)
      fill(
        comparing,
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
    showLabels(episodes[labelled].labels);
    await showing;
    if (player.isLeft || !showing) return;
    if (id2) drawParting(parted);
    else if (isFirst) aside(drawOffers(), el("span"));
  }

  const refresh = whenChanged(load, draw);
  const onAddress = () => {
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
    aside(refresh(), parting);
  };
  addEventListener("popstate", onAddress);
  addEventListener("themechange", onTheme);
  Object.assign(lastShown, { rec, id, row: 0 });
  return {
    node: player.node,
    turn,
    back,
    update(_state, _contents, given) {
      labeller = given;
      labeller?.sayFor(id2 ? "AB"[labelled] : "");
      if (!neighbours) aside(drawNeighbours(), turning);
      return refresh();
    },
    async labelTarget() {
      await settledNeighbours();
      return addresses[labelled];
    },
    onLabelled: (labels, whose) => whose === addresses[labelled].id && showLabels(labels),
    onKey: (event) => state.scene || player.onKey(event),
    leave() {
      removeEventListener("popstate", onAddress);
      removeEventListener("themechange", onTheme);
      labeller?.sayFor("");
      player.leave();
    },
  };
}
