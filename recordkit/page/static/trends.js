// Turns the curves of runs into lines: smoothed, or grouped into a mean and a band.
import { upTo } from "./common.js";
import { indexAt, number, plural } from "./numbers.js";

const GROUP_POINTS = 300;
// These match names of hyperparameters. They are tried only on one whose value differs in every run.
const RUN_DETAIL =
  /(^|[._-])(run|exp|experiment|job|title|time|timestamp|date|comment)($|[._-])|(dir|directory|path|folder|file)$/i;
const IDENTIFIER = /(^|\.)name$|(^|[._-])(p?id|timestamp|start_time)$/i;
const EXPERIMENT_CHOICE = /^(env|algo|model|policy|task)/i;

/** A centred Gaussian moving mean, so it does not lag. `amount` is from 0 to 1. Non-finite values stay as they are. */
export function smoothed(values, amount) {
  const width = (amount * amount * values.length) / 12;
  if (width < 0.4) return values;
  const weights = upTo(Math.ceil(3 * width) + 1).map((distance) => Math.exp(-0.5 * (distance / width) ** 2));
  return values.map((value, index) => {
    // Near an end the window narrows, or a rising curve would bend there.
    const reach = Math.min(weights.length - 1, Math.max(Math.min(index, values.length - 1 - index), Math.ceil(width)));
    let [sum, total] = [0, 0];
    for (let other = index - reach; other <= index + reach; other++) {
      if (!Number.isFinite(values[other])) continue;
      sum += values[other] * weights[Math.abs(other - index)];
      total += weights[Math.abs(other - index)];
    }
    return Number.isFinite(value) ? sum / total : value;
  });
}

/** A run's interpolated value at a step. Where a restart repeated the step, the later attempt counts. */
function valueAt(attempts, step) {
  const line = attempts.find(({ x, fadesFrom }) => step >= x[0] && step <= x.at(-1) && step < (fadesFrom ?? Infinity));
  if (!line) return NaN;
  const { x, y } = line;
  const index = indexAt(x, step);
  return step === x[index]
    ? y[index]
    : y[index] + ((y[index + 1] - y[index]) * (step - x[index])) / (x[index + 1] - x[index]);
}

/** A line of the mean, minimum and maximum of the runs that reach each step. A member has a line for each attempt. */
export function grouped(members) {
  const steps = [...new Set(members.flat().flatMap((line) => line.x))].sort((a, b) => a - b);
  const stride = Math.ceil(steps.length / GROUP_POINTS);
  const x = steps.filter((_, index) => index % stride === 0 || index === steps.length - 1);
  const values = x.map((step) => members.map((attempts) => valueAt(attempts, step)).filter(Number.isFinite));
  const y = values.map((atStep) => atStep.reduce((sum, value) => sum + value, 0) / atStep.length);
  const [low, high] = [Math.min, Math.max].map((pick) =>
    values.map((atStep) => (atStep.length ? pick(...atStep) : NaN)),
  );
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
  return names.filter((name) => new Set(hparams.map((run) => JSON.stringify(run[name]))).size > 1);
}

/**
 * The names of the hyperparameters that were varied, without seeds and without those that only identify a run, such as
 * its name or folder. `runs` maps each run's name to its hyperparameters.
 */
export function settings(runs) {
  const [hparams, names] = [Object.values(runs), Object.keys(runs)];
  const namesEachRun = (name) => {
    const runValues = names.map((run) => [run, runs[run][name]]).filter(([, value]) => value !== undefined);
    if (new Set(runValues.map(([, value]) => value)).size < runValues.length) return false;
    const isText = runValues.every(([, value]) => typeof value === "string");
    if (isText && RUN_DETAIL.test(name)) return true;
    const hasRunsName = isText && runValues.every(([run, value]) => value.includes(run.split("/").at(-1)));
    return (hasRunsName || IDENTIFIER.test(name)) && !EXPERIMENT_CHOICE.test(name);
  };
  return differing(hparams).filter((name) => !/seed/i.test(name) && !namesEachRun(name));
}
