// Shortens names so that what tells them apart stays in view.

const words = (name) => name.split(/(?<=[\s/_,·-])/);

/** Returns a function that shortens any of `names` to at most `most` characters. */
export function shortener(names, most) {
  const distinct = [...new Set(names)];
  const shared = new Set(
    distinct.length > 1
      ? words(distinct[0]).filter((word) => distinct.every((name) => words(name).includes(word)))
      : [],
  );
  const withoutShared = (name) =>
    words(name)
      .map((word) => (shared.has(word) ? "…" : word))
      .join("")
      .replace(/…+/g, "…");
  const isAnyLong = distinct.some((name) => name.length > most);
  const shorter = new Map(distinct.map((name) => [name, isAnyLong ? withoutShared(name) : name]));
  return (name) => cut(shorter.get(name) ?? name, [...shorter.values()], most);
}

/** Replaces part of a name by "…", as near to the middle as it can while the name still differs from the others. */
function cut(name, others, most) {
  if (name.length <= most) return name;
  const ends = Array.from({ length: most }, (_, head) => [
    name.slice(0, head),
    name.slice(name.length - (most - 1 - head)),
  ]);
  ends.sort(([a], [b]) => Math.abs(a.length - most / 2) - Math.abs(b.length - most / 2));
  const isUnique = ([head, tail]) =>
    others.every((other) => other === name || !(other.startsWith(head) && other.endsWith(tail)));
  return (ends.find(isUnique) ?? ends[0]).join("…");
}
