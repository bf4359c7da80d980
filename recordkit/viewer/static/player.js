// One or two episodes on one timeline: pictures, plots and the exact values at the cursor.
import { chart } from "./chart.js";
import { ask, box, button, choice, el, fill, go, link, muted, number, problem, request, whenChanged } from "./common.js";

/** One episode's pictures and values. */
class Side {
  constructor(address, episode, name) {
    Object.assign(this, { address, episode, name });
    this.screens = episode.cameras.map((camera) => ({ camera, canvas: el("canvas"), caption: el("figcaption", {}, episode.drawn.includes(camera) && "Drawing…") }));
    this.values = el("tbody");
    const agents = Object.entries(episode.returns).filter(([, sums]) => sums.length > 1);
    const facts = [`return ${number(episode.total_reward)}`, `${number(episode.length)} steps`, episode.end, `env ${episode.env}`];
    this.node = box(
      "card side",
      box("bar", el("h2", {}, `${name}${episode.name ?? "Episode"} #${episode.number}`), muted(facts.join(" · "))),
      agents.map(([key, sums]) => box("muted", `${key} per agent: ${sums.map(number).join(", ")}`)),
      episode.thinned && box("muted", `${number(episode.count)} of its steps are stored, and the timeline counts those.`),
      episode.reason && box("alarm", `Saved because of: ${episode.reason}`),
      episode.markedKeys.length > 0 && box("alarm", `Non-finite values in ${episode.markedKeys.join(", ")}`),
      this.screens.length
        ? box("cameras", this.screens.map(({ canvas, caption }) => el("figure", {}, canvas, caption)))
        : box("empty", `No pictures are stored, and none can be drawn. ${episode.obstacle}`),
    );
    this.table = box("card", name && el("h3", {}, `${name}values`), el("table", { className: "values" }, this.values));
  }

  /** Loads a position, and returns a function that shows all of it at once. */
  async load(position, isLeft) {
    const where = { ...this.address, at: Math.min(position, this.episode.count) };
    const picture = async (_, camera) => {
      try {
        let response = await request("picture", { ...where, camera });
        while (response.status === 202 && !isLeft()) {
          const { reached } = await response.json();
          fill(this.screens[camera].caption, `Drawing… step ${number(reached)} of ${number(where.at)}`);
          response = await request("picture", { ...where, camera });
        }
        if (response.status === 204) return { note: "no frame for this step" };
        return { image: await createImageBitmap(await response.blob()), step: Number(response.headers.get("X-Step")) };
      } catch (error) {
        return { note: error.message, isError: true };
      }
    };
    const [data, ...pictures] = await Promise.all([ask("values", where), ...this.screens.map(picture)]);
    return () => {
      pictures.forEach(({ image, step, note, isError }, index) => {
        const { camera, canvas, caption } = this.screens[index];
        canvas.width = image?.width ?? canvas.width;
        if (image) {
          canvas.height = image.height;
          canvas.classList.toggle("small", image.width < 200);
          canvas.getContext("2d").drawImage(image, 0, 0);
          image.close();
        }
        const remark = note ?? (step === data.step ? "" : `the frame of step ${step}`);
        const isUnmarked = this.episode.drawn.includes(camera) && camera !== "drawn afterwards";
        fill(caption, camera, isUnmarked && " (drawn afterwards)", remark && `: ${remark}`).className = isError ? "alarm" : "";
      });
      const step = `${data.step}${where.at === this.episode.count ? " (the last observation)" : ""}`;
      const rows = [["step", step], ["return so far", number(data.total ?? 0)], ...Object.entries(data.values)];
      const cell = (text) => el("td", { className: /\b(nan|inf)\b/.test(text) ? "alarm" : "" }, text);
      fill(this.values, rows.map(([key, text]) => el("tr", {}, el("th", {}, key), cell(text))));
    };
  }
}

function defaultKeys(keys) {
  const named = (name, isNext) => keys.filter((key) => key.split("/").includes(name) && key.startsWith("next/") === isNext);
  return [...named("reward", true), ...named("action", false), ...named("observation", false).slice(0, 1)].slice(0, 6);
}

export function playerView(main, state) {
  const addresses = [{ rec: state.rec, id: state.id }, ...(state.id2 ? [{ rec: state.rec2, id: state.id2 }] : [])];
  let [sides, charts, keys] = [[], [], state.keys ? state.keys.split("\n") : undefined];
  let [wanted, shown, last, speed] = [Math.max(Math.trunc(state.step) || 0, 0), -1, 0, 1];
  let [isLoading, isLeft, playing, saving] = [false, false, null, null];

  const scrubber = el("input", { type: "range", min: 0, ariaLabel: "Step", oninput: () => jump(Number(scrubber.value)) });
  const position = el("span", { id: "position" });
  const play = button("Play", toggle, { className: "primary", title: "Space" });
  const speeds = [0.1, 0.25, 0.5, 1, 2, 4, 16].map((each) => [each, `${each}×`]);
  const [jumps, plots, stage, trouble] = [el("span"), box("stack"), el("div"), el("div")];
  const body = el("div", {}, trouble, stage);
  const transport = box(
    "bar card transport",
    play,
    button("‹", () => jump(wanted - 1), { ariaLabel: "Previous step", title: "←, or with Shift 10 steps" }),
    button("›", () => jump(wanted + 1), { ariaLabel: "Next step", title: "→, or with Shift 10 steps" }),
    scrubber,
    position,
    choice("Speed", speeds, 1, (value) => (speed = Number(value))),
    jumps,
    state.id2
      ? button("Stop comparing", () => go({ view: "episode", ...addresses[0], step: wanted }))
      : button("Compare…", () => go({ view: "episodes", rec: state.rec, rec2: state.rec, id2: state.id })),
  );
  fill(main, transport, body);

  function remember() {
    // Browsers limit how often the URL may change.
    saving ??= setTimeout(() => {
      saving = null;
      if (!isLeft) history.replaceState(null, "", link({ ...state, step: wanted }));
    }, 150);
  }

  async function seek(to) {
    wanted = scrubber.value = Math.max(0, Math.min(to, last));
    for (const each of charts) each.moveCursor(wanted);
    remember();
    if (isLoading) return;
    isLoading = true;
    try {
      while (shown !== wanted && !isLeft) {
        const [at, loading] = [wanted, sides];
        const showers = await Promise.all(loading.map((side) => side.load(at, () => isLeft)));
        for (const show of showers) show();
        shown = loading === sides ? at : -1;
        fill(position, `${number(at)} / ${number(last)}`).dataset.at = at;
        fill(trouble);
      }
    } catch (error) {
      fill(trouble, problem(error.message));
      pause();
    }
    isLoading = false;
  }

  function jump(to) {
    pause();
    seek(to);
  }

  function pause() {
    cancelAnimationFrame(playing);
    playing = null;
    fill(play, "Play");
  }

  function toggle() {
    if (playing || !sides.length) return pause();
    let [exact, before] = [wanted < last ? wanted : 0, performance.now()];
    const advance = (now) => {
      exact += (Math.max(now - before, 0) / 1000) * sides[0].episode.fps * speed;
      before = now;
      playing = requestAnimationFrame(advance);
      if (!isLoading || exact >= last) seek(Math.floor(exact));
      if (exact >= last) pause();
    };
    fill(play, "Pause");
    playing = requestAnimationFrame(advance);
  }

  async function plot(key) {
    const having = sides.filter((side) => side.episode.keys.includes(key));
    const found = await Promise.all(having.map((side) => ask("series", { ...side.address, key })));
    const lines = found.flatMap(({ lines }, index) =>
      lines.map((line, dimension) => {
        const look = sides.length > 1 && { colour: lines.length > 1 ? dimension : index, isDashed: having[index] !== sides[0] };
        return { ...line, ...look, label: `${having[index].name}${line.label}`.replace(/: $/, "") };
      }),
    );
    const drawn = chart({ lines, marks: sides.flatMap((side) => side.episode.marks), length: last, onSeek: jump, height: 130 });
    const close = button("✕", () => choose(keys.filter((each) => each !== key)), { className: "quiet push", ariaLabel: `Remove ${key}` });
    const hidden = found[0]?.hidden > 0 && muted(`and ${found[0].hidden} more dimensions`);
    return { drawn, card: box("card plot", box("bar", el("h3", {}, key), hidden, close), drawn) };
  }

  function choose(chosen) {
    keys = chosen;
    state.keys = keys.join("\n");
    remember();
    drawPlots().catch((error) => fill(trouble, problem(error.message)));
  }

  async function drawPlots() {
    const all = [...new Set(sides.flatMap((side) => side.episode.keys))];
    keys ??= defaultKeys(all);
    const drawn = await Promise.all(keys.map(plot));
    charts = drawn.map((each) => each.drawn);
    for (const each of charts) each.moveCursor(wanted);
    const others = [["", "Plot another key…"], ...all.filter((key) => !keys.includes(key))];
    fill(plots, drawn.map((each) => each.card), box("bar", choice("Plot another key", others, "", (key) => choose([...keys, key]))));
  }

  async function draw(episodes) {
    const names = episodes.length > 1 ? ["A: ", "B: "] : [""];
    const follows = sides.length > 0 && wanted === last;
    sides = episodes.map((episode, index) => new Side(addresses[index], episode, names[index]));
    last = scrubber.max = Math.max(...episodes.map((episode) => episode.count));
    const marked = episodes.flatMap((episode) => episode.marks.slice(0, 1));
    fill(
      jumps,
      button("Lowest reward", () => jump(episodes[0].lowest)),
      " ",
      marked.length > 0 && button("First non-finite", () => jump(Math.min(...marked)), { className: "alarm" }),
    );
    shown = -1;
    // The first drawn picture takes a while, so the rest of the page comes before it.
    const isDrawn = episodes.some((episode) => episode.drawn.length);
    await Promise.all([drawPlots(), isDrawn || seek(follows ? last : wanted)]);
    if (isDrawn) seek(follows ? last : wanted);
    const [nodes, tables] = [sides.map((side) => side.node), sides.map((side) => side.table)];
    const alone = () => box("split", box("stack", nodes, tables), plots);
    fill(stage, sides.length > 1 ? box("stack", box("split", nodes), plots, box("split", tables)) : alone());
  }

  function onKey(event) {
    if (event.target.matches("select") || event.altKey || event.ctrlKey || event.metaKey) return;
    const stride = event.shiftKey ? 10 : 1;
    const to = { ArrowLeft: wanted - stride, ArrowRight: wanted + stride, Home: 0, End: last }[event.key];
    if (to === undefined && event.key !== " ") return;
    event.preventDefault();
    to === undefined ? toggle() : jump(to);
  }

  const load = whenChanged(() => Promise.all(addresses.map((address) => ask("episode", address))), draw);
  // A finished episode can still gain its clip, which is delivered at the next reset.
  const isSettled = () => sides.length && sides.every(({ episode }) => episode.end !== "open" && episode.cameras.length);
  document.addEventListener("keydown", onKey);
  return {
    update: async () => isSettled() || load(),
    leave() {
      isLeft = true;
      pause();
      document.removeEventListener("keydown", onKey);
    },
  };
}
