// The page of an episode: the player, with its neighbours in the selection, its labels and comparing.
import { button, choice, el, fill, muted, whenChanged } from "./common.js";
import { fullName, widthOf } from "./keys.js";
import { Labeller } from "./labels.js";
import { currentState, go } from "./navigation.js";
import { number } from "./numbers.js";
import { Player } from "./player.js";
import { ServedEpisode } from "./served.js";
import { ask, isAborted } from "./server.js";

// The presses of Next, less those of Previous, that have yet to be followed.
let turnsDue = 0;

export function episodeView(state) {
  const { rec, id, rec2, id2, where, sort } = state;
  const addresses = [{ rec, id }, ...(id2 ? [{ rec: rec2, id: id2 }] : [])];
  // The table that it was opened from.
  const table = { view: "episodes", rec, where, sort, page: state.page, columns: state.columns, show: state.show };
  const player = new Player(state);
  const [turning, labelling, comparing] = ["", "", "push"].map((name) => el("div", { className: `bar ${name}` }));
  const [reason, parting] = [el("span"), el("span")];
  fill(player.tools, button("‹ Episodes", () => go(table), { title: "Escape" }), turning, labelling, reason, parting, comparing);
  let [neighbours, labeller, labels, versions, urlStep] = [null, null, {}, null, state.step];

  const open = (changes) => go({ ...table, view: "episode", keys: currentState().keys, ...changes });
  const compareWith = (other) => open({ id, rec2: other.rec, id2: other.id, step: player.step });
  /** What is beside the episode may fail without it. */
  const aside = (promise, node) => promise.catch((error) => isAborted(error) || fill(node, muted(error.message)));

  async function turn(stride) {
    turnsDue += stride;
    const found = await neighbours?.catch(() => null);
    if (player.isLeft || !turnsDue) return;
    const other = found?.[turnsDue > 0 ? "next" : "previous"];
    turnsDue = other ? turnsDue - Math.sign(turnsDue) : 0;
    if (other) open({ id: other, rec2, id2 });
  }

  // They are found once, so that Next still works after a label has taken the episode out of the selection.
  async function drawNeighbours() {
    neighbours = ask("neighbours", { rec, id, where, sort });
    neighbours.catch(() => (neighbours = null));
    turn(0);
    const { at, matching, previous, next } = await neighbours;
    const arrow = (label, side, other) => button(label, () => turn(side === "next" ? 1 : -1), { disabled: !other, title: `${side[0].toUpperCase()}: the ${side} episode of the selection` });
    fill(turning, at !== null && [arrow("Previous", "previous", previous), muted(`${number(at + 1)} of ${number(matching)}`), arrow("Next", "next", next)]);
  }

  async function drawOffers() {
    const any = button("Compare…", () => go({ ...table, rec2: rec, id2: id }));
    fill(comparing, any);
    const offers = await ask("offers", { rec, id });
    const title = (each) => `${each.run} #${each.number}, training step ${number(each.global_step)}, return ${number(each.total_reward)}`;
    const options = [["", `Compare with the same start (${offers.length})`], ...offers.map((each, index) => [index, title(each)])];
    if (offers.length) comparing.prepend(choice("Compare with the same start", options, "", (index) => compareWith(offers[index])));
  }

  async function drawParting() {
    const { isComparable, step, key, entry } = await ask("difference", { rec, id, rec2, id2 });
    const [side] = player.sides;
    if (!key) return fill(parting, muted(isComparable ? "They are the same in every step that both have." : "They have no key in common to compare."));
    const name = fullName(side.steps.keys.get(key), Math.floor(entry / widthOf(side.steps.keys.get(key))));
    fill(parting, button(`They first differ at step ${number(step)}, in ${name}`, () => side.goTo(key, entry, step), { className: "link" }));
  }

  function showLabels(now) {
    labels = now;
    player.sides[0]?.showLabels(labels, labeller && ((remove) => labeller.send({ remove })));
  }

  async function load() {
    const isAsked = !versions && state.step === undefined && (where || sort);
    const [telling, ...episodes] = await Promise.all([isAsked ? ask("telling", { rec, id, where, sort }) : {}, ...addresses.map((each) => ask("episode", each))]);
    if (telling.query) {
      player.startStep = telling.step;
      fill(reason, button(`${telling.query} points to step ${number(telling.step)}`, () => player.jump(telling.step), { className: "link" }));
    }
    return episodes;
  }

  async function draw(episodes) {
    if (player.isLeft) return;
    const [isFirst, latest] = [!versions, episodes.map((each) => each.version).join()];
    const showing = latest !== versions && player.show(episodes.map((about, index) => new ServedEpisode(addresses[index], about)));
    versions = latest;
    showLabels(episodes[0].labels);
    await showing;
    if (player.isLeft || !showing) return;
    if (id2) {
      fill(comparing, button("Stop comparing", () => open({ id, step: player.step })));
      aside(drawParting(), parting);
    } else if (isFirst) aside(drawOffers(), el("span"));
  }

  const refresh = whenChanged(load, draw);
  const onAddress = () => {
    // The user has typed another step into the URL, or gone back to one.
    const { step, id: now } = currentState();
    if (now === id && step !== undefined && step !== urlStep) setTimeout(() => player.isLeft || player.jump(Number(step) || 0));
    urlStep = undefined;
  };
  addEventListener("popstate", onAddress);
  return {
    node: player.node,
    update(_, contents) {
      if (contents.mayEdit && !labeller) {
        labeller = new Labeller(contents.root, () => ({ rec, id, labels }), showLabels);
        fill(labelling, labeller.node);
      }
      if (!neighbours) aside(drawNeighbours(), turning);
      return refresh();
    },
    onKey(event) {
      const stride = { n: 1, j: 1, p: -1, k: -1 }[event.key];
      if (stride) turn(stride);
      else if (event.key === "Escape") go(table);
      else if (!labeller?.onKey(event)) player.onKey(event);
    },
    leave() {
      removeEventListener("popstate", onAddress);
      if (currentState().view !== "episode") turnsDue = 0;
      player.leave();
    },
  };
}
