// The images, histograms and texts that runs have logged.
import { Axis, Chart } from "./chart.js";
import { HEAT } from "./colours.js";
import { arrange, box, clamp, el, empty, fill, muted, note, problem, swatch, whenChanged } from "./common.js";
import { currentState, joined, remember } from "./navigation.js";
import { nearestIndex, number, ticks } from "./numbers.js";
import { RunChooser } from "./runs.js";
import { ask, isAborted, route, whenSeen } from "./server.js";

const KINDS = ["images", "histograms", "texts"];
const [MOST_CARDS, THE_LATEST] = [120, 2 ** 40];

/** A chart's layer with a histogram for each step, in which a brighter bin holds more values. */
class Histograms {
  height = 170;

  constructor({ steps, edges, shares }) {
    this.steps = steps;
    this.edges = edges;
    this.shares = shares;
  }

  draw(context, view) {
    const { steps, edges, shares, height } = this;
    const binHeight = height / (edges.length - 1);
    steps.forEach((step, index) => {
      const left = index ? view.x((steps[index - 1] + step) / 2) : 0;
      const right = index + 1 < steps.length ? view.x((step + steps[index + 1]) / 2) : view.width;
      const most = Math.max(...shares[index]);
      shares[index].forEach((share, bin) => {
        context.fillStyle = `rgb(${HEAT[Math.floor((share / most) * 255) || 0]})`;
        context.fillRect(
          Math.floor(left),
          Math.floor(height - (bin + 1) * binHeight),
          Math.ceil(right - left) + 1,
          Math.ceil(binHeight) + 1,
        );
      });
    });
    return ticks(edges[0], edges.at(-1), 4).map(([value, text]) => [
      height * (1 - (value - edges[0]) / (edges.at(-1) - edges[0])),
      text,
    ]);
  }

  tip(step, down) {
    const { steps, edges, shares, height } = this;
    const index = nearestIndex(steps, step);
    const bin = clamp(Math.floor((1 - down / height) * (edges.length - 1)), 0, edges.length - 2);
    const label = `${number(edges[bin], 3)} to ${number(edges[bin + 1], 3)}`;
    return { step: steps[index], rows: [{ label, text: `about ${number(100 * shares[index][bin], 3)}%` }] };
  }
}

/** The card of what one run logged under one name. It shows the latest step until the user picks another. */
function mediaCard({ run, kind, name }, chooser) {
  const [body, caption, problemList] = [box("logged"), muted(), el("div")];
  const urlName = `${kind} ${run} ${name}`;
  let chosen = currentState()[urlName];
  const oninput = () => {
    chosen = slider.value === slider.max ? undefined : slider.value;
    load().catch(fail);
  };
  const slider = el("input", {
    type: "range",
    min: 0,
    ariaLabel: `Step of ${name}`,
    hidden: true,
    oninput,
    onchange: () => remember({ [urlName]: chosen }),
  });
  const runLabel =
    chooser.rows.size > 1 &&
    el("div", { className: "muted one-line", title: run }, swatch(chooser.colourOf(run)), chooser.nameOf(run));
  const heading = box("bar", el("h3", { title: name }, name), caption);
  const node = box("card media", heading, runLabel, problemList, body, slider);
  const fail = (error) => isAborted(error) || fill(body, problem(error.message));
  let [latest, chart, version] = [0, null, null];

  async function load() {
    const call = ++latest;
    const logged = await ask("logged", { run, kind, name, at: chosen ?? THE_LATEST });
    if (call !== latest) return;
    const { steps, at } = logged;
    fill(problemList, logged.problems.map(problem));
    if (kind === "histograms") {
      chart ??= new Chart(new Axis({ name: urlName }), { label: name });
      fill(caption, logged.count > steps.length && `${steps.length} of ${number(logged.count)}`);
      const margin = (steps.at(-1) - steps[0]) / (2 * steps.length);
      chart.axis.whole = [steps[0] - margin, steps.at(-1) + margin];
      const marks = logged.bad.map((step) => ({
        step,
        className: "mark",
        title: `Some values are not finite at step ${number(step)}`,
      }));
      return arrange(body, [chart.show(new Histograms(logged), marks).node]);
    }
    Object.assign(slider, { hidden: steps.length < 2, max: steps.length - 1, value: at });
    fill(caption, `step ${number(steps[at])}`);
    const onerror = () => fill(body, problem(`${logged.file} is not a picture that this browser can show.`));
    const onload = ({ target }) => target.classList.toggle("small", target.naturalWidth < 200);
    fill(
      body,
      kind === "texts"
        ? el("pre", {}, logged.text)
        : el("img", { src: route("image", { file: logged.file }), alt: name, onerror, onload }),
    );
  }

  const follow = (newVersion) => {
    if (newVersion !== version) whenSeen(node, load, fail);
    version = newVersion;
  };
  return { node, follow, close: () => chart?.close() };
}

export function mediaView() {
  const filter = el("input", { type: "search", ariaLabel: "Filter", placeholder: "Filter by name" });
  filter.oninput = () => {
    remember({ name: filter.value });
    draw(listing);
  };
  const [messages, tiles] = [el("div"), box("tiles narrow")];
  const chooser = new RunChooser(box("bar toolbar", filter), messages, tiles);
  let [cards, listing] = [new Map(), { items: [], problems: [] }];

  function draw(newListing) {
    listing = newListing;
    const items = listing.items.filter(({ name }) => name.toLowerCase().includes(filter.value.toLowerCase()));
    items.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind) || a.name.localeCompare(b.name));
    const before = cards;
    cards = new Map();
    for (const { version, ...item } of items.slice(0, MOST_CARDS)) {
      const name = JSON.stringify(item);
      const card = before.get(name) ?? mediaCard(item, chooser);
      cards.set(name, card);
      card.follow(String(version));
    }
    for (const [name, card] of before) if (!cards.has(name)) card.close();
    arrange(
      tiles,
      [...cards.values()].map((card) => card.node),
    );
    const advice = listing.items.length
      ? "No name matches the filter."
      : "What log_image, log_histogram and log_str write to the chosen runs appears here.";
    const more =
      items.length > MOST_CARDS && note(`These are ${MOST_CARDS} of ${items.length}. Use the filter for the rest.`);
    fill(messages, listing.problems.map(note), more, !items.length && empty("No images, histograms or texts", advice));
  }

  const refresh = whenChanged(() => ask("media", { runs: joined(chooser.chosen) }), draw);
  return {
    node: chooser.node,
    async update(state, contents) {
      if (filter.value !== (state.name ?? "")) {
        filter.value = state.name ?? "";
        refresh.forget();
      }
      if (chooser.update(state, contents)) await refresh();
    },
  };
}
