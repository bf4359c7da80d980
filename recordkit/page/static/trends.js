// Turns the curves of runs into lines: smoothed, or grouped into a mean and a band.
import { upTo } from "./common.js";
import { indexAt, number, plural } from "./numbers.js";

const GROUP_POINTS = 300;
// Names of hyperparameters. Each counts only where no two runs have the same value.
const OF_A_RUN =
  /(^|[._-])(run|exp|experiment|job|title|time|timestamp|date|comment)($|[._-])|(dir|directory|path|folder|file)$/i;
const IDENTIFIER = /(^|\.)name$|(^|[._-])(p?id|timestamp|start_time)$/i;
const OF_AN_EXPERIMENT = /^(env|algo|model|policy|task)/i;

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

/** A run's value at a step, from the one attempt that no later one has gone back over there. */
function valueAt(attempts, step) {
  const line = attempts.find(({ x, fadesFrom }) => step >= x[0] && step <= x.at(-1) && step < (fadesFrom ?? Infinity));
  if (!line) return NaN;
  const { x, y } = line;
  const index = indexAt(x, step);
  return step === x[index]
    ? y[index]
    : y[index] + ((y[index + 1] - y[index]) * (step - x[index])) / (x[index + 1] - x[index]);
}

/** The mean of some runs, each a list of lines, and a band from the lowest to the highest, among those that reach each step. */
export function grouped(members) {
  const steps = [...new Set(members.flat().flatMap((line) => line.x))].sort((a, b) => a - b);
  const stride = Math.ceil(steps.length / GROUP_POINTS);
  const x = steps.filter((_, index) => index % stride === 0 || index === steps.length - 1);
  const values = x.map((step) => members.map((attempts) => valueAt(attempts, step)).filter(Number.isFinite));
  const y = values.map((each) => each.reduce((sum, value) => sum + value, 0) / each.length);
  const [low, high] = [Math.min, Math.max].map((pick) => values.map((each) => (each.length ? pick(...each) : NaN)));
  const detail = (index) =>
    `mean of the lines of ${plural(values[index].length, "run")} at step ${number(Math.round(x[index]))}, from ${number(low[index], 3)} to ${number(high[index], 3)}`;
  return { x, y, low, high, detail };
}

/** Says what a point of an attempt is: a logged value with its step, or the mean of which values. */
export function describePoint(attempt, index, withExtremes) {
  const { first, last, count, low, high, lowStep, highStep, isSample } = attempt;
  if (!count[index]) return `not finite at step ${number(first[index])}`;
  if (count[index] === 1) return `step ${number(lowStep[index])}`;
  const extremes = `\nlowest ${number(low[index])} at ${number(lowStep[index])}, highest ${number(high[index])} at ${number(highStep[index])}`;
  return `mean of ${plural(count[index], isSample ? "sampled value" : "value")} in steps ${number(first[index])} to ${number(last[index])}${withExtremes ? extremes : ""}`;
}

/** The names of the hyperparameters that are not the same in all runs. */
export function differing(hparams) {
  const names = [...new Set(hparams.flatMap(Object.keys))].sort();
  return names.filter((name) => new Set(hparams.map((each) => JSON.stringify(each[name]))).size > 1);
}

/** Those that were varied: not the seeds, and not what only names or places each run. `runs` has each one's by its name. */
export function settings(runs) {
  const [hparams, names] = [Object.values(runs), Object.keys(runs)];
  const namesEachRun = (name) => {
    const own = names.map((run) => [run, runs[run][name]]).filter(([, value]) => value !== undefined);
    if (new Set(own.map(([, value]) => value)).size < own.length) return false;
    const isText = own.every(([, value]) => typeof value === "string");
    if (isText && OF_A_RUN.test(name)) return true;
    const hasRunsName = isText && own.every(([run, value]) => value.includes(run.split("/").at(-1)));
    return (hasRunsName || IDENTIFIER.test(name)) && !OF_AN_EXPERIMENT.test(name);
  };
  return differing(hparams).filter((name) => !/seed/i.test(name) && !namesEachRun(name));
}
