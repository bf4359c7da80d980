// Asks the server, without using up the six connections that a browser allows.
import { query } from "./navigation.js";

const SLOW_AT_ONCE = 3;
let controller = new AbortController();
let [slowRunning, slowWaiting] = [0, []];

/** Frees the connections, for the page that comes next. */
export function abortRequests() {
  controller.abort();
  controller = new AbortController();
}

export const isAborted = (error) => error.name === "AbortError";

/** The address of a route, with the token that the page was opened with. */
export const route = (name, parameters) => `${name}?${query({ ...parameters, token: new URLSearchParams(location.search).get("token") })}`;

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

/** Loads something when its element comes near the screen, and again if that was aborted. */
export function whenSeen(node, load, onError) {
  const observer = new IntersectionObserver(
    (entries) => {
      if (!entries.at(-1).isIntersecting) return;
      observer.unobserve(node);
      slowly(load).catch((error) => (isAborted(error) ? observer.observe(node) : onError(error)));
    },
    { rootMargin: "300px" },
  );
  observer.observe(node);
}
