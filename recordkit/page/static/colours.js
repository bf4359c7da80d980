// The colours of series and of heat maps. All are visible in both the light and the dark theme.

const FIRST = [
  "#2a7fd4",
  "#e8830c",
  "#17a673",
  "#d6479b",
  "#8a6be0",
  "#b89b00",
  "#12a9c4",
  "#d9453a",
  "#78a62a",
  "#9c7255",
];
const GOLDEN_ANGLE = 137.508;
const RAMP = [
  [33, 30, 84],
  [44, 92, 150],
  [32, 150, 142],
  [116, 200, 92],
  [250, 232, 92],
];
export const NON_FINITE = [255, 40, 70];

/** The colour of the series with this index, as hex. Beyond the fixed palette, hues are a golden angle apart. */
export function colour(index) {
  if (index < FIRST.length) return FIRST[index];
  const [hue, lightness] = [(index * GOLDEN_ANGLE) % 360, [0.66, 0.4, 0.53][index % 3]];
  const channel = (turn) => {
    const sector = (turn + hue / 30) % 12;
    const value =
      lightness - 0.62 * Math.min(lightness, 1 - lightness) * Math.max(-1, Math.min(sector - 3, 9 - sector, 1));
    return Math.round(255 * value)
      .toString(16)
      .padStart(2, "0");
  };
  return `#${[0, 8, 4].map(channel).join("")}`;
}

export const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

/** 256 colours from low to high, each as three channels. */
export const HEAT = Array.from({ length: 256 }, (_, level) => {
  const place = (level / 256) * (RAMP.length - 1);
  const [from, to] = [RAMP[Math.floor(place)], RAMP[Math.floor(place) + 1]];
  return from.map((value, channel) => Math.round(value + (to[channel] - value) * (place % 1)));
});

export const HEAT_GRADIENT = `linear-gradient(to right, ${RAMP.map((stop) => `rgb(${stop})`)})`;
