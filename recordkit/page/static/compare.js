// Compares two evaluations.
import { box, button, choice, el, empty, fill, whenChanged } from "./common.js";
import { queryField } from "./completion.js";
import { change, currentState, go, remember } from "./navigation.js";
import { number, plural } from "./numbers.js";
import { ask, isMistake } from "./server.js";
import { Verdict } from "./verdict.js";

/**
 * The part of a state that says what is compared.
 * @param {import("./navigation.js").State} state
 */
export const comparisonIn = ({ a, whereA, b, whereB, on }) => ({ a, whereA, b, whereB, on });

/** The state that opens one pair of a comparison. From there, J and K go to the other pairs. */
export const pairState = (state, pair) => ({
  view: "episode",
  rec: state.a,
  id: pair.a,
  rec2: state.b,
  id2: pair.b,
  ...comparisonIn(state),
});

const titleOf = ({ title, step, count }) =>
  [title, step !== null && `step ${number(step)}`, plural(count, "episode")].filter(Boolean).join(" · ");

export function compareView() {
  const verdict = new Verdict();
  const messages = el("div");
  /** @type {import("./navigation.js").State} */
  let compared = {};
  let firstPair = null;

  const field = (label, placeholder, name, side) => {
    const onChange = (input) =>
      (input.value.trim() || undefined) !== currentState()[name] &&
      change({ [name]: input.value.trim(), range: undefined });
    return {
      name,
      ...queryField(label, placeholder, () => ask("completions", { rec: currentState()[side] }), onChange),
    };
  };
  const fields = [
    field("Filter of A", "Filter", "whereA", "a"),
    field("Filter of B", "Filter", "whereB", "b"),
    field("Compare on", "return, or success, or -length", "on", "b"),
  ];
  const choosers = [el("span"), el("span")];
  const swap = button("Swap", () =>
    change({ a: compared.b, whereA: compared.whereB, b: compared.a, whereB: compared.whereA }),
  );
  const side = (index) =>
    box("bar", el("span", { className: "letter" }, "AB"[index]), choosers[index], fields[index].node);
  const controls = box("bar toolbar choosing", side(0), side(1), box("bar", "on", fields[2].node, swap));

  function drawChoosers({ evaluations, state }) {
    controls.hidden = !evaluations.length;
    for (const [index, letter] of [..."AB"].entries()) {
      const [rec, where] = [letter.toLowerCase(), `where${letter}`];
      const chosen = evaluations.findIndex(
        (evaluation) => evaluation.rec === state[rec] && evaluation.where === (state[where] ?? ""),
      );
      const options = [
        ...evaluations.map((evaluation, at) => [at, titleOf(evaluation)]),
        ...(chosen < 0 ? [[-1, state[rec] ? `${state[rec]}, filtered` : "Choose…"]] : []),
      ];
      fill(
        choosers[index],
        choice(`Evaluation ${letter}`, options, chosen, (at) =>
          change({ [rec]: evaluations[at].rec, [where]: evaluations[at].where, range: undefined }),
        ),
      );
    }
  }

  /** Lists the evaluations. If the URL names none to compare, it chooses the latest two. */
  async function loadChoices() {
    const evaluations = await ask("evaluations");
    const [a, b] = evaluations.filter((evaluation) => evaluation.step !== null).slice(-2);
    if (b && !currentState().a && !currentState().b && currentState().view === "compare") {
      remember({ a: a.rec, whereA: a.where, b: b.rec, whereB: b.where });
    }
    return { evaluations, state: comparisonIn(currentState()) };
  }

  const refreshChoosers = whenChanged(loadChoices, drawChoosers);
  const refresh = whenChanged(
    async () => ({ state: compared, comparison: await ask("comparison", compared) }),
    ({ state, comparison }) => {
      firstPair = comparison.pairs.length ? pairState(state, comparison.pairs[0]) : null;
      verdict.node.hidden = false;
      verdict.show(comparison, (index) => pairState(state, comparison.pairs[index]));
    },
  );
  verdict.node.hidden = controls.hidden = true;

  return {
    node: el("div", {}, controls, messages, verdict.node),
    async update() {
      await refreshChoosers();
      const before = compared;
      compared = comparisonIn(currentState());
      for (const { input, name } of fields) if (compared[name] !== before[name]) input.value = compared[name] ?? "";
      const lacksTwo = !compared.a || !compared.b || (compared.a === compared.b && compared.whereA === compared.whereB);
      const advice =
        'recordkit.evaluate(policy, "LunarLander-v3", "runs/name", tag="b") records an evaluation. This page will notice.';
      fill(messages, lacksTwo && empty("Choose two evaluations", advice));
      try {
        if (!lacksTwo) return await refresh();
      } catch (error) {
        if (isMistake(error)) forget();
        throw error;
      }
      forget();
    },
    turn: () => firstPair && go(firstPair),
  };

  function forget() {
    verdict.node.hidden = true;
    firstPair = null;
    refresh.forget();
  }
}
