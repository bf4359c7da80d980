// Turns the curves of runs into lines: smoothed, or grouped into a mean and a band.
import { upTo } from "./common.js";
import { indexAt, number } from "./numbers.js";

const GROUP_POINTS = 300;

/** A bell-shaped moving mean, which lags by nothing. `amount` is from 0 to 1. What is not finite stays so. */
export function smoothed(values, amount) {
  const width = (amount * amount * values.length) / 12;
  if (width < 0.4) return values;
  const weights = upTo(Math.ceil(3 * width) + 1).map((distance) => Math.exp(-0.5 * (distance / width) ** 2));
  return values.map((own, index) => {
    // Near an end the window narrows, or a rising curve would bend there.
    const reach = Math.min(weights.length - 1, Math.max(Math.min(index, values.length - 1 - index), Math.ceil(width)));
    let [sum, total] = [0, 0];
    for (let other = index - reach; other <= index + reach; other++) {
      if (!Number.isFinite(values[other])) continue;
      sum += values[other] * weights[Math.abs(other - index)];
      total += weights[Math.abs(other - index)];
    }
    return Number.isFinite(own) ? sum / total : own;
  });
}

function valueAt({ x, y }, step) {
  const index = indexAt(x, step);
  if (!x.length || step < x[0] || step > x.at(-1)) return NaN;
  return step === x[index] ? y[index] : y[index] + ((y[index + 1] - y[index]) * (step - x[index])) / (x[index + 1] - x[index]);
}

/** The mean of some lines, and a band from the lowest to the highest, among those that reach each step. */
export function grouped(members) {
  const steps = [...new Set(members.flatMap((line) => line.x))].sort((a, b) => a - b);
  const stride = Math.ceil(steps.length / GROUP_POINTS);
  const x = steps.filter((_, index) => index % stride === 0 || index === steps.length - 1);
  const values = x.map((step) => members.map((line) => valueAt(line, step)).filter(Number.isFinite));
  const y = values.map((each) => each.reduce((sum, value) => sum + value, 0) / each.length);
  const [low, high] = [Math.min, Math.max].map((pick) => values.map((each) => (each.length ? pick(...each) : NaN)));
  const text = (index) => `${number(y[index])} (${number(low[index], 3)} to ${number(high[index], 3)}, ${values[index].length} runs)`;
  return { x, y, low, high, text };
}

/** The names of the hyperparameters that are not the same in all runs. */
export function differing(hparams) {
  const names = [...new Set(hparams.flatMap(Object.keys))].sort();
  return names.filter((name) => new Set(hparams.map((each) => JSON.stringify(each[name]))).size > 1);
}

/** Those that set runs apart, without the seeds, and without what only names or places each run. */
export function settings(hparams) {
  const isOwn = (name) => new Set(hparams.map((each) => JSON.stringify(each[name]))).size === hparams.length;
  const isOfRun = (name) => /(^|\.)name$|(^|[._-])(run|exp|experiment|job|title|dir|path|folder|time|timestamp|date|comment)($|[._-])/i.test(name) && !/^(env|algo|model|policy|task)/i.test(name);
  return differing(hparams).filter((name) => !/seed/i.test(name) && !(isOwn(name) && isOfRun(name) && typeof hparams[0][name] === "string"));
}
