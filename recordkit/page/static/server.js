// Asks the server, without using up the six connections that a browser allows.
import { query } from "./navigation.js";

const [SLOW_AT_ONCE, RETRY_MILLISECONDS] = [3, 1500];
let controller = new AbortController();
let [slowRunning, slowWaiting] = [0, []];

/** Frees the connections, for the page that comes next. */
export function abortRequests() {
  controller.abort();
  controller = new AbortController();
}

export const isAborted = (error) => error.name === "AbortError";

/** A fetch fails with a TypeError while the server is away. */
export const isOffline = (error) => error instanceof TypeError && !document.getElementById("offline").hidden;

/** Whether the server answered with an error, so that repeating the request is of no use. */
export const isMistake = (error) => !isAborted(error) && !(error instanceof TypeError);

/** The address of a route, with the token that the page was opened with. */
export const route = (name, parameters) =>
  `${name}?${query({ ...parameters, token: new URLSearchParams(location.search).get("token") })}`;

export async function request(name, parameters = {}, method = "GET") {
  const offline = document.getElementById("offline");
  const options = { method, signal: method === "GET" ? controller.signal : null };
  const response = await fetch(route(name, parameters), options).catch((error) => {
    offline.hidden &&= isAborted(error);
    throw error;
  });
  offline.hidden = true;
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: "The viewer failed. Its terminal has the details." }));
  throw new Error(body.error);
}

export const ask = async (name, parameters) => (await request(name, parameters)).json();

/** Runs work that may take long, a few at a time, so that there are connections left for the rest. */
export async function slowly(work) {
  const { signal } = controller;
  if (slowRunning < SLOW_AT_ONCE) slowRunning++;
  else await new Promise((resolve) => slowWaiting.push(resolve));
  try {
    signal.throwIfAborted();
    return await work();
  } finally {
    if (slowWaiting.length) slowWaiting.shift()();
    else slowRunning--;
  }
}

/** Loads something when its element comes near the screen, and again if that was aborted or the server was away. */
export function whenSeen(node, load, onError) {
  const observer = new IntersectionObserver(
    (entries) => {
      if (!entries.at(-1).isIntersecting) return;
      observer.unobserve(node);
      slowly(load).catch((error) =>
        isMistake(error)
          ? onError(error)
          : setTimeout(() => observer.observe(node), isAborted(error) ? 0 : RETRY_MILLISECONDS),
      );
    },
    { rootMargin: "300px" },
  );
  observer.observe(node);
}
