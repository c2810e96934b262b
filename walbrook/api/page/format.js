const UNKNOWN = "–";

export const count = (value) => value?.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }) ?? UNKNOWN;

function inUnits(value, fewest, units) {
  if (value == null) return UNKNOWN;
  const [unit, size] = units.find(([, size]) => value >= fewest * size) ?? units.at(-1);
  return `${count(value / size)} ${unit}`;
}

export const duration = (seconds) => inUnits(seconds, 2, [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]]);
export const size = (bytes) => inUnits(bytes, 1, [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3], ["B", 1]]);
export const position = (lsn) => lsn ?? UNKNOWN;
