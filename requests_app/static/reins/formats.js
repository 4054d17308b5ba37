// How the console's scripts write numbers and times.

const written = (options) => new Intl.NumberFormat("en", options).format;

export const whole = written({maximumFractionDigits: 0});
export const compact = written({notation: "compact", maximumSignificantDigits: 3});
export const percent = written({style: "percent", maximumSignificantDigits: 2});
export const amount = written({maximumSignificantDigits: 3, maximumFractionDigits: 2, roundingPriority: "morePrecision"});

export function duration(seconds) {
  if (seconds < 1) return `${whole(1000 * seconds)}\xa0ms`;
  if (seconds < 100) return `${seconds.toFixed(1)}\xa0s`;
  return seconds < 6000 ? `${whole(seconds / 60)}\xa0min` : `${(seconds / 3600).toFixed(1)}\xa0h`;
}

/** As 2030-01-31T12:00, in UTC. */
export const minute = (seconds) => new Date(1000 * seconds).toISOString().slice(0, 16);
