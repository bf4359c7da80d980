// An episode's values and pictures, from the server. See steps.js for what a source is.
import { ask, request } from "./server.js";
import { readRectangle } from "./steps.js";

const [PARTS_AT_ONCE, LONG_VALUES] = [40, 1 << 18];
const [FRAMES_AT_ONCE, KEPT_BYTES] = [96, 1 << 27];

export class ServedEpisode {
  constructor(address, about) {
    this.address = address;
    this.about = about;
    this.waiting = [];
  }

  /** Small rectangles that are wanted at the same moment share a request. */
  numbers(key, start, stop, first, last) {
    const part = { key, start, stop, first, last, ...Promise.withResolvers() };
    if ((stop - start) * (last - first) > LONG_VALUES) this.send([part]);
    else if (this.waiting.push(part) === 1) {
      queueMicrotask(() => {
        while (this.waiting.length) this.send(this.waiting.splice(0, PARTS_AT_ONCE));
      });
    }
    return part.promise;
  }

  async send(parts) {
    try {
      const listed = parts.map(({ key, start, stop, first, last }) => [key.name, start, stop, first, last]);
      const buffer = await (await request("numbers", { ...this.address, parts: JSON.stringify(listed) })).arrayBuffer();
      let offset = 0;
      for (const { key, start, stop, first, last, resolve } of parts) {
        const rectangle = readRectangle(buffer, offset, key, stop - start, last - first);
        offset = rectangle.end;
        resolve(rectangle);
      }
    } catch (error) {
      for (const { reject } of parts) reject(error);
    }
  }

  texts(key, start, stop) {
    return ask("texts", { ...this.address, key: key.name, start, stop });
  }

  film(camera) {
    return new ServedFilm({ ...this.address, camera });
  }
}

/**
 * Fetches the pictures of as many positions as the server manages in one request. For a picture that is still being
 * drawn, the frame has `reached`, the position that the drawing has got to.
 */
export async function fetchFrames(address, positions) {
  const buffer = await (await request("frames", { ...address, at: positions.join("\n") })).arrayBuffer();
  let offset = 4 + new DataView(buffer).getUint32(0, true);
  const listed = JSON.parse(new TextDecoder().decode(buffer.slice(4, offset)));
  return listed.map((frame) => {
    const start = offset;
    offset += frame.bytes ?? 0;
    return { ...frame, file: frame.bytes ? new Blob([buffer.slice(start, offset)]) : null };
  });
}

/** One camera's pictures. During playback it prefetches the coming ones, one request at a time. */
class ServedFilm {
  constructor(address) {
    this.address = address;
    this.frames = new Map();
    this.bytes = 0;
    this.fetching = null;
    this.later = [];
    this.reached = null;
  }

  /** `watcher` has `onProgress(reached)`, and `isWanted()`, which ends the wait when it is false. */
  async get(position, later, watcher) {
    this.later = later;
    while (!this.frames.has(position)) {
      if (!watcher.isWanted()) return undefined;
      await (this.fetching ?? this.fetch([position, ...later]));
      if (this.reached !== null) watcher.onProgress(this.reached);
    }
    const { file, step, isExact } = this.frames.get(position);
    this.fetchAhead();
    return file && { image: await createImageBitmap(file), step, isExact };
  }

  fetchAhead() {
    const missing = this.later.filter((position) => !this.frames.has(position));
    // If this fails, the error comes again when that picture is wanted.
    if (!this.fetching && missing.length > this.later.length / 4) this.fetch(missing).catch(() => (this.later = []));
  }

  fetch(positions) {
    const missing = [...new Set(positions)].filter((position) => !this.frames.has(position)).slice(0, FRAMES_AT_ONCE);
    this.fetching = fetchFrames(this.address, missing)
      .then((frames) => {
        for (const frame of frames) this.keep(frame);
      })
      .finally(() => (this.fetching = null));
    return this.fetching;
  }

  keep(frame) {
    this.reached = frame.reached ?? null;
    if (this.reached !== null) return;
    this.frames.set(frame.at, frame);
    this.bytes += frame.bytes;
    for (const [position, old] of this.bytes > KEPT_BYTES ? this.frames : []) {
      if (this.bytes <= KEPT_BYTES * 0.9) break;
      this.frames.delete(position);
      this.bytes -= old.bytes;
    }
  }

  /** Fetches a picture without loss. Playback gets large pictures as JPEG. */
  async exact(position) {
    const [{ file }] = await fetchFrames({ ...this.address, exact: 1 }, [position]);
    return file && createImageBitmap(file);
  }
}
