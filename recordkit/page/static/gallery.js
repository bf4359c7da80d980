// The last frame of each episode on a page of the selection.
import { box, el, fill, muted } from "./common.js";
import { number, plural } from "./numbers.js";
import { fetchFrames } from "./served.js";
import { whenSeen } from "./server.js";

const [SIDE, THE_END] = [320, 2 ** 40];

/** A link whose picture is loaded, or drawn, when it comes into view. Its `describe` fills in the rest. */
export function galleryTile(rec, id, viewpoint) {
  const [picture, facts] = [box("thumbnail"), el("div")];
  const node = el("a", { className: "card tile" }, picture, facts);
  let length = null;
  const showMessage = (...words) => fill(picture, muted(...words));

  async function load() {
    const showWaiting = () => picture.querySelector("canvas") || showMessage(el("progress"), " Drawing…");
    const slowTimer = setTimeout(showWaiting, 500);
    try {
      for (;;) {
        const [frame] = await fetchFrames({ rec, id, viewpoint, side: SIDE, fresh: 1 }, [THE_END]);
        clearTimeout(slowTimer);
        if (frame.reached === undefined) return await paint(frame.file);
        showMessage(el("progress", { value: Math.max(frame.reached, 0), max: length }), " Drawing…");
      }
    } finally {
      clearTimeout(slowTimer);
    }
  }

  async function paint(file) {
    if (!file) return showMessage("No frame");
    const image = await createImageBitmap(file);
    const canvas = el("canvas", {
      width: image.width,
      height: image.height,
      className: image.width < 160 ? "small" : "",
    });
    canvas.getContext("2d").drawImage(image, 0, 0);
    fill(picture, canvas);
  }

  /** Updates the tile in place, so that a running episode keeps the focus while its picture is reloaded. */
  const describe = (episode, columns) => {
    if (episode.length !== length) whenSeen(node, load, (error) => (showMessage(error.message).title = error.message));
    length = episode.length;
    const filledColumns = columns.filter(([field]) => (episode.cells[field] ?? null) !== null);
    fill(
      facts,
      box(
        "bar",
        el("b", {}, `#${episode.number}`),
        muted(`env ${episode.env}`),
        el("span", { className: "push" }, `return ${number(episode.total_reward, 4)}`),
      ),
      box("muted one-line", `${plural(episode.length, "step")} · ${episode.end}`),
      box(
        "chips",
        filledColumns.map(([field, title]) =>
          el("span", { className: "chip" }, el("span", {}, `${title}: ${number(episode.cells[field], 4)}`)),
        ),
      ),
    );
  };
  return { node, anchor: node, describe };
}
