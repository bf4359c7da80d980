// The clips of runs, in a grid of runs by steps that play together.
import {
  arrange,
  box,
  button,
  checkbox,
  choice,
  el,
  empty,
  fill,
  muted,
  pager,
  problem,
  styled,
  swatch,
  whenChanged,
} from "./common.js";
import { change, go, joined } from "./navigation.js";
import { number } from "./numbers.js";
import { RunChooser } from "./runs.js";
import { ask, request, whenSeen } from "./server.js";

const REST_MILLISECONDS = 600;
const turnToPage = (page) => change({ page });

/** The clip is fetched whole, because a streaming video holds one of the six connections that a browser allows. */
function clipCard(clip, run, recordings, onReady) {
  const video = el("video", { muted: true, playsInline: true, tabIndex: 0, oncanplay: onReady });
  // The controls would cover a small picture, so they show only on hover or focus.
  video.onpointerenter = video.onfocus = () => (video.controls = true);
  video.onpointerleave = video.onblur = () => (video.controls = false);
  const screen = box("screen", clip.problem ? problem(clip.problem) : video);
  const fail = (error) => fill(screen, problem(error.message));

  async function load(convert) {
    const response = await request("clip", {
      file: clip.file,
      convert: convert ? 1 : undefined,
      fps: convert ? clip.fps : undefined,
    });
    URL.revokeObjectURL(video.src);
    video.src = URL.createObjectURL(await response.blob());
    video.onerror = () =>
      convert
        ? fail(new Error(`This browser cannot play ${clip.file}, even as H.264.`))
        : whenSeen(screen, () => load(true), fail);
  }

  if (!clip.problem) whenSeen(screen, () => load(!clip.file.endsWith(".mp4")), fail);
  const openEpisode = async () => go({ view: "episode", ...(await ask("origin", { run, file: clip.file })) });
  const hasEpisodes = recordings.some((recording) =>
    recording.startsWith(run === "." ? "episodes/" : `${run}/episodes/`),
  );
  const episode =
    hasEpisodes &&
    clip.number !== null &&
    button(`#${clip.number}`, () => openEpisode().catch((error) => caption.after(problem(error.message))), {
      className: "link",
      title: "Open its episode",
    });
  const facts = [
    clip.unfinished
      ? clip.global_step !== null && `began at training step ${number(clip.global_step)}`
      : `step ${number(clip.step)}`,
    clip.total_reward !== null && `return ${number(clip.total_reward, 4)}`,
    clip.reason,
    clip.drawn && "drawn afterwards",
  ];
  const caption = box(
    "bar",
    el("h3", { title: clip.name }, clip.name),
    episode,
    clip.unfinished && el("span", { className: "chip alarm" }, "unfinished"),
  );
  return Object.assign(box("card clip", caption, screen, muted(facts.filter(Boolean).join(" · "))), { video });
}

export function clipsView() {
  /** @type {import("./navigation.js").State} */
  let state = {};
  let [recordings, cards, isPlaying, restTimer] = [[], new Map(), false, null];
  const play = button("Play all", () => setPlaying(!isPlaying), { className: "primary", title: "Space" });
  const newest = checkbox("Newest first", false, (isOn) => change({ newest: isOn ? 1 : undefined, page: undefined }));
  const [tags, paging, messages, grid] = [el("span"), el("div", { className: "push" }), el("div"), el("div")];
  const chooser = new RunChooser(box("bar toolbar", play, tags, newest, paging), messages, box("scroll", grid));
  // The grid's headings and cells, by name. They are reused, so that a new clip does not interrupt those that play.
  let parts = new Map();
  const readyVideos = () =>
    [...cards.values()].map((card) => card.video).filter((video) => video.isConnected && video.readyState > 0);

  function start(video, time) {
    video.currentTime = time;
    video.play().catch(() => {}); // This rejects if the video is paused before it begins.
  }

  /** Plays or pauses all clips. They start together, and restart together once the longest has ended. */
  function setPlaying(isOn) {
    isPlaying = isOn;
    clearTimeout(restTimer);
    fill(play, isOn ? "Pause all" : "Play all");
    for (const video of readyVideos()) isOn ? start(video, 0) : video.pause();
  }

  /** Starts a clip that has loaded late at the time which the other clips have reached. */
  function joinPlayback({ target }) {
    if (!isPlaying || target.played.length || !target.paused) return;
    const time = Math.max(0, ...readyVideos().map((video) => video.currentTime));
    if (time < target.duration) start(target, time);
  }

  grid.addEventListener(
    "ended",
    () => {
      clearTimeout(restTimer);
      if (isPlaying && readyVideos().every((video) => video.paused))
        restTimer = setTimeout(() => setPlaying(true), REST_MILLISECONDS);
    },
    true,
  );

  function draw(data) {
    const names = [...new Set([...data.names, state.tag])].filter(Boolean);
    fill(
      tags,
      (names.length > 1 || state.tag) &&
        choice("Name", [["", "All names"], ...names], state.tag ?? "", (tag) => change({ tag, page: undefined })),
    );
    fill(paging, pager(data, turnToPage));
    const advice =
      state.tag && data.names.length
        ? `These runs have no clip called ${state.tag}. Choose another name.`
        : chooser.chosen.length
          ? "These runs have logged no video. A VideoRecorder's clip appears when its episode ends, and an episode that was never filmed is drawn when you open it."
          : "Choose a run.";
    fill(messages, data.problems.map(problem), !data.matching && empty("No clips", advice));
    const [cardsBefore, partsBefore] = [cards, parts];
    [cards, parts] = [new Map(), new Map()];
    const part = (name, make) => parts.set(name, partsBefore.get(name) ?? make()).get(name);
    const card = (clip, run) => {
      const name = JSON.stringify([clip.file, clip.unfinished && !clip.problem ? clip.frames >> 8 : clip.version]);
      return cards.set(name, cardsBefore.get(name) ?? clipCard(clip, run, recordings, joinPlayback)).get(name);
    };
    const isGrid = data.rows.length > 1;
    const row = ({ run, cells }) => [
      part(`run ${run}`, () =>
        el("div", { className: "run-name", title: run }, swatch(chooser.colourOf(run)), chooser.nameOf(run)),
      ),
      ...cells.map((clips, index) =>
        arrange(
          part(`${data.steps[index]} ${run}`, () => box("stack")),
          clips.map((clip) => card(clip, run)),
        ),
      ),
    ];
    const headings = [
      part("corner", () => el("div")),
      ...data.steps.map((step) => part(`step ${step}`, () => box("muted step-name", `step ${number(step)}`))),
    ];
    const ungridded = () => data.rows.flatMap(({ run, cells }) => cells.flat().map((clip) => card(clip, run)));
    grid.className = isGrid ? "clip-grid" : "tiles";
    styled(grid, { gridTemplateColumns: isGrid ? `110px repeat(${data.steps.length}, minmax(170px, 420px))` : "" });
    arrange(grid, isGrid ? [...headings, ...data.rows.flatMap(row)] : ungridded());
    for (const [name, old] of cardsBefore) if (!cards.has(name)) URL.revokeObjectURL(old.video.src);
  }

  const load = () =>
    ask("grid", {
      runs: joined(chooser.chosen),
      tag: state.tag,
      newest: state.newest,
      page: Math.max(Math.trunc(state.page) || 0, 0),
    });
  const refresh = whenChanged(async () => ({ ...(await load()), tag: state.tag }), draw);
  return {
    node: chooser.node,
    async update(newState, contents) {
      [state, recordings] = [newState, contents.recordings];
      newest.input.checked = Boolean(state.newest);
      if (chooser.update(state, contents)) await refresh();
    },
    onKey(event) {
      if (event.key !== " " || event.target.matches("button, input, video")) return;
      event.preventDefault();
      setPlaying(!isPlaying);
    },
    leave: () => setPlaying(false),
  };
}
