// Finding episodes: a selection as a table or a gallery, beside return over training.
import { Axis, Chart } from "./chart.js";
import { colour } from "./colours.js";
import { arrange, box, button, choice, clamp, el, empty, fill, note, pager, problem, whenChanged } from "./common.js";
import { queryField } from "./completion.js";
import { cameraOf } from "./episode.js";
import { galleryTile } from "./gallery.js";
import { Lines } from "./lines.js";
import { change, currentState, go, lastShown, lines, link, remember } from "./navigation.js";
import { asNumber, number, plural } from "./numbers.js";
import { Reasons } from "./reasons.js";
import { ask, isMistake } from "./server.js";

const COLUMNS = [
  ["number", "Episode"],
  ["total_reward", "Return"],
  ["length", "Length"],
  ["end", "End"],
  ["env", "Env"],
  ["global_step", "Step"],
];
const FORMATS = [
  ["html", "One page to share"],
  ["mp4", "Video"],
  ["lerobot", "LeRobot"],
  ["hdf5", "HDF5"],
  ["npz", "npz"],
  ["parquet", "Parquet"],
  ["csv", "CSV"],
  ["recording", "Recording"],
];
const FIELD_ALIASES = { return: "total_reward", step: "global_step" };

export function episodesView() {
  /** @type {import("./navigation.js").State} */
  let state = {};
  let [recordings, completions, focused, viewpoint, latestData] = [null, null, null, undefined, null];
  // Resolves once the table is redrawn after the user returns from an episode. Key presses wait for it.
  let returning = null;
  // The row or tile of each episode, which is reused for as long as the episode stays on the page.
  let items = new Map();
  // If the focused episode has left the page, the index that it had. J and K continue from there.
  let gap = 0;

  const expireCompletions = () => setTimeout(() => (completions = null), 5000);
  const names = () => (completions ??= ask("completions", { rec: state.rec }).finally(expireCompletions));
  const applyTo = (name) => (input) =>
    (input.value.trim() || undefined) !== currentState()[name] &&
    change({ [name]: input.value.trim(), page: undefined, range: undefined, shareRange: undefined });
  const filter = queryField("Filter", "Filter: return < 0 and max(abs(action)) > 0.9", names, applyTo("where"));
  const order = queryField("Sort by", "Sort: -max(action)", names, applyTo("sort"));
  const column = queryField("Add a column", "Add a column: min(next/reward)", names, (input, isEntered) => {
    if (isEntered && input.value.trim())
      change({ columns: [...new Set([...(lines(state.columns) ?? []), input.value.trim()])].join("\n") });
    if (isEntered) input.value = "";
  });
  filter.node.classList.add("wide");
  const shortcuts = [
    ["Open worst", "worst", "primary"],
    ["Open best", "best", ""],
  ].map(([label, which, className]) => button(label, () => openExtreme(which), { className }));
  const modes = [
    ["Table", undefined],
    ["Gallery", "gallery"],
  ].map(([label, show]) =>
    Object.assign(
      button(label, () => change({ show })),
      { show },
    ),
  );
  const [comparePrompt, chooser, messages, count, paging, command] = [
    el("div"),
    el("span"),
    el("div"),
    el("h3", { id: "count" }),
    el("div"),
    el("code"),
  ];
  const [head, body, tiles] = [el("thead"), el("tbody"), box("gallery")];
  const table = box("card scroll", el("table", { className: "episodes" }, head, body));
  const axis = new Axis({ name: "range" });
  const reasons = new Reasons();
  const chart = new Chart(axis, {
    label: "Return by step",
    onPick: (...place) => openDot(chart.layer.dotAt(...place)),
  });
  const copy = button("Copy", () => navigator.clipboard?.writeText(command.textContent).catch(() => {}), {
    className: "quiet push",
    onpointerdown: () => getSelection().selectAllChildren(command),
  });
  const hint = el("p", { className: "muted" });
  const aside = box("card aside", el("h3", {}, "Return by training step"), chart.node, hint);
  const format = choice("Format", FORMATS, "html", (value) => change({ format: value }));
  const exportBar = box("card toolbar bar", format, command, copy);
  const exportButton = button("Export…", () => change({ format: state.format ? undefined : format.value }), {
    className: "push",
  });
  const beside = box("stack beside", reasons.node, aside);
  const results = box("results", box("stack", table, tiles, paging), beside);
  const controls = el(
    "div",
    {},
    box("bar toolbar", chooser, filter.node, order.node, shortcuts),
    box("bar toolbar", count, box("segments", modes), column.node, exportButton),
    exportBar,
  );
  const node = el("div", {}, comparePrompt, controls, messages, results);

  /** The state that opens an episode. If the user is choosing one to compare with, the episode chosen before is A. */
  function target(id) {
    const { rec2, id2, where, sort, page, columns, show, why, camera } = currentState();
    const selection = { view: "episode", rec: state.rec, where, sort, page, columns, show, why, camera };
    return id2
      ? { ...(state.rec === rec2 && selection), view: "episode", rec: rec2, id: id2, rec2: state.rec, id2: id }
      : { ...selection, id };
  }

  const openDot = (dot) => dot && go(target(dot.line.ids[dot.index]));

  // The selection is loaded again, since the filter may have been typed just before this click.
  async function openExtreme(which) {
    const selection = await load().catch(() => ({}));
    if (selection[which] && node.isConnected) go(target(selection[which]));
  }

  function heading([field, title]) {
    const [by, isDescending] = latestData.order;
    const direction = (FIELD_ALIASES[by] ?? by) === field ? (isDescending ? "descending" : "ascending") : null;
    const reversed = /^[\w.]+$/.test(field) ? `-${field}` : `-(${field})`;
    const resort = () => change({ sort: direction === "ascending" ? reversed : field, page: undefined });
    const addedColumns = lines(state.columns) ?? [];
    const remove = () => change({ columns: addedColumns.filter((other) => other !== field).join("\n") });
    return el(
      "th",
      { className: field === "end" ? "text" : "", ariaSort: direction },
      button(title + ({ ascending: " ↑", descending: " ↓" }[direction] ?? ""), resort, { className: "quiet", title }),
      addedColumns.includes(field) &&
        button("✕", remove, { className: "quiet", ariaLabel: `Remove the column ${title}` }),
    );
  }

  function tableRow(id) {
    const [anchor, pictures] = [el("a"), el("td", { className: "text muted" })];
    const row = el("tr", { onclick: (event) => event.target.closest("a") || go(target(id)) });
    const first = el("td", {}, anchor);
    const describe = (episode, columns) => {
      const cell = (value, className = "") => el("td", { className, title: number(value ?? "") }, number(value ?? ""));
      const fixed = ([field]) =>
        field === "end"
          ? cell([episode.end, episode.reason].filter(Boolean).join(" · "), "text")
          : cell(episode[field]);
      const addedCell = ([field]) => cell(field === "worker" ? episode.worker : episode.cells[field]);
      fill(anchor, `#${episode.number}`).title = `${episode.id}\n${episode.worker}`;
      arrange(row, [first, ...COLUMNS.slice(1).map(fixed), pictures, ...columns.map(addedCell)]);
    };
    return { node: row, anchor, pictures, describe };
  }

  function drawItems(data) {
    const isGallery = state.show === "gallery";
    const before = items;
    // When a label takes an episode out of the selection, the one that moves into its place comes next.
    const [place, hadFocus] = [[...before.values()].indexOf(focused), focused?.node.contains(document.activeElement)];
    const hasSeveralWorkers = new Set(data.rows.map((row) => row.worker)).size > 1;
    const columns = hasSeveralWorkers && !isGallery ? [...data.columns, ["worker", "Worker"]] : data.columns;
    items = new Map();
    for (const episode of data.rows) {
      const name = JSON.stringify([state.rec, episode.id, isGallery && [viewpoint]]);
      const item =
        before.get(name) ?? (isGallery ? galleryTile(state.rec, episode.id, viewpoint) : tableRow(episode.id));
      item.anchor.href = link(target(episode.id));
      item.anchor.onclick = () => (item.anchor.href = link(target(episode.id)));
      item.anchor.onfocus = () => focusOn(item);
      item.episode = episode;
      item.describe(episode, columns);
      items.set(name, item);
    }
    [table.hidden, tiles.hidden, aside.hidden] = [isGallery, !isGallery, isGallery];
    fill(
      head,
      el("tr", {}, COLUMNS.map(heading), el("th", { className: "text muted" }, "Pictures"), columns.map(heading)),
    );
    arrange(isGallery ? body : tiles, []);
    arrange(
      isGallery ? tiles : body,
      [...items.values()].map((item) => item.node),
    );
    if (place >= 0 && !focused.node.isConnected) gap = hadFocus ? place : 0;
  }

  function focusOn(item) {
    focused?.node.classList.remove("focused");
    focused = item;
    focused.node.classList.add("focused");
  }

  /** Makes J and K continue from the episode that was open last, or from its row if it has left the selection. */
  function focusOnLastShown() {
    const lastItem = [...items.values()].find((item) => item.episode.id === lastShown.id);
    if (lastItem) lastItem.anchor.focus();
    else {
      focused?.node.classList.remove("focused");
      focused?.anchor.blur();
      [focused, gap] = [null, lastShown.row];
    }
    lastShown.id = null;
  }

  /** Fills in the Pictures column. It loads apart from the table, as it is slower and a clip can follow its episode. */
  async function drawPictureSources() {
    const rows = [...items.values()].filter((item) => item.pictures && item.pictures.textContent !== "stored");
    const sources = rows.length
      ? await ask("filmed", { rec: state.rec, ids: rows.map((row) => row.episode.id).join("\n") })
      : {};
    for (const { pictures, episode } of rows) {
      const { source, why } = sources[episode.id] ?? {};
      Object.assign(fill(pictures, source), {
        title: why ?? "",
        className: source === "stored" ? "text" : "text muted",
      });
    }
  }

  function drawChart({ points, trend, matching }) {
    const [x, y] = [0, 1].map((index) => points.map((point) => asNumber(point[index])));
    const dots = { x, y, ids: points.map((point) => point[2]), label: "return", colour: colour(0), isDots: true };
    const mean = {
      x: trend.map(([step]) => step),
      y: trend.map(([, value]) => asNumber(value)),
      label: "mean",
      colour: colour(1),
    };
    const marks = points
      .filter((_, index) => !Number.isFinite(y[index]))
      .map(([step, value]) => ({ step, className: "mark", title: `A return of ${number(value)}` }));
    const margin = (x.at(-1) - x[0]) / 50;
    axis.whole = [x[0] - margin, x.at(-1) + margin];
    chart.show(new Lines([dots, mean], { height: 260 }), marks);
    fill(
      hint,
      points.length < matching && "The highest and lowest of each stretch. ",
      trend.length > 0 && `The line is the mean of each ${Math.round(matching / trend.length)} episodes. `,
      "Click a point to open it.",
    );
  }

  function draw(data) {
    latestData = data;
    const total = plural(data.total, "episode");
    fill(count, data.matching < data.total ? `${number(data.matching)} of ${total}` : total);
    for (const shortcut of shortcuts) shortcut.disabled = !data.total;
    const advice = data.total
      ? "Loosen or clear the filter."
      : "They appear here within a second or two of being recorded.";
    fill(
      messages,
      [...data.problems, ...data.mistakes].map(problem),
      !data.matching && empty(data.total ? "No episode matches" : "No episodes yet", advice),
    );
    results.hidden = !data.matching;
    drawItems(data);
    fill(
      paging,
      pager(data, (page) => change({ page })),
    );
    fill(command, data.commands[state.format] ?? data.commands.html);
    exportButton.disabled = !data.matching;
    exportBar.hidden = !(state.format && data.matching);
    beside.hidden = state.show === "gallery" && !state.where;
    if (data.matching) drawChart(data);
  }

  function load() {
    const { where, sort, page, columns } = currentState();
    const pageIndex = Math.max(Math.trunc(Number(page)) || 0, 0);
    return ask("episodes", { rec: state.rec, where, sort, columns, viewpoint, page: pageIndex });
  }

  const refresh = whenChanged(async () => ({ ...(await load()), state }), draw);

  function drawControls(contents, before) {
    const listed = JSON.stringify([state.rec, contents.recordings]);
    if (listed !== recordings) {
      const title = (name) =>
        name === "." ? "This recording" : name.replace(/(^|\/)episodes\//, " · ").replace(/^ · /, "");
      const options = [...new Set([...contents.recordings, state.rec])].map((name) => [name, title(name)]);
      const hadFocus = chooser.contains(document.activeElement);
      fill(
        chooser,
        choice("Recording", options, state.rec, (rec) =>
          change({ rec, page: undefined, range: undefined, shareRange: undefined, camera: undefined }),
        ),
      );
      if (hadFocus) chooser.querySelector("select").focus();
      [recordings, completions] = [listed, null];
    }
    for (const [name, { input }] of Object.entries({ where: filter, sort: order }))
      if (state[name] !== before[name]) input.value = state[name] ?? "";
    for (const mode of modes) mode.ariaPressed = String(mode.show === state.show);
    exportButton.ariaExpanded = String(Boolean(state.format));
    if (state.format) format.value = state.format;
    if (state.id2 !== before.id2) {
      const cancel = button("Cancel", () => change({ rec2: undefined, id2: undefined }), { className: "link" });
      fill(comparePrompt, state.id2 && note(["Choose the episode to compare with, from any recording. ", cancel]));
    }
  }

  return {
    node,
    async update(urlState, contents) {
      controls.hidden = !contents.recordings.length && !urlState.rec;
      if (controls.hidden) {
        results.hidden = true;
        const advice = contents.runs.length
          ? 'These runs have logged values but stored no episodes. env = recordkit.record(env, "runs/name") stores them.'
          : 'Record some with env = recordkit.record(env, "runs/name"). This page will notice.';
        return fill(messages, empty("No episodes here yet", advice));
      }
      const before = state;
      state = {
        ...urlState,
        rec: urlState.rec ?? (contents.recordings.includes(before.rec) ? before.rec : contents.recordings[0]),
      };
      if (!urlState.rec) remember({ rec: state.rec });
      viewpoint = cameraOf(contents.root, state);
      axis.followUrl();
      drawControls(contents, before);
      try {
        const drawing = refresh();
        if (lastShown.id && lastShown.rec === state.rec && !state.id2)
          returning = drawing.then(focusOnLastShown, () => {});
        await drawing;
      } catch (error) {
        // The results are hidden, since they belong to an earlier selection or are no longer on the disk.
        if (isMistake(error))
          [results.hidden, exportBar.hidden, exportButton.disabled, count.textContent] = [true, true, true, ""];
        if (results.hidden) refresh.forget();
        throw error;
      }
      await Promise.all([drawPictureSources(), reasons.update(state)]);
    },
    async turn(stride) {
      await returning;
      const pageItems = [...items.values()];
      const to = pageItems.includes(focused) ? pageItems.indexOf(focused) + stride : gap + Math.min(stride, 0);
      pageItems[clamp(to, 0, pageItems.length - 1)]?.anchor.focus();
    },
    async labelTarget() {
      await returning;
      return focused?.node.isConnected && !results.hidden && { rec: state.rec, id: focused.episode.id };
    },
    async openFocused() {
      await returning;
      if (focused?.node.isConnected && !results.hidden) go(target(focused.episode.id));
    },
    async onLabelled() {
      await returning;
      await refresh().catch(() => {});
    },
    onKey(event) {
      if (event.key !== "/") return;
      event.preventDefault();
      filter.input.focus();
    },
  };
}
