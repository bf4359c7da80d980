// Shortens names so that what tells them apart stays in view.

const words = (name) => name.split(/(?<=[\s/_,·-])/);

/** A function that gives each of the names in at most `most` characters. */
export function shortener(names, most) {
  const all = [...new Set(names)];
  const shared = new Set(
    all.length > 1 ? words(all[0]).filter((word) => all.every((name) => words(name).includes(word))) : [],
  );
  const withoutShared = (name) =>
    words(name)
      .map((word) => (shared.has(word) ? "…" : word))
      .join("")
      .replace(/…+/g, "…");
  const isAnyLong = all.some((name) => name.length > most);
  const shorter = new Map(all.map((name) => [name, isAnyLong ? withoutShared(name) : name]));
  return (name) => cut(shorter.get(name) ?? name, [...shorter.values()], most);
}

/** Leaves out a part that no other name differs in, as near to the middle as may be. */
function cut(name, others, most) {
  if (name.length <= most) return name;
  const ends = Array.from({ length: most }, (_, head) => [
    name.slice(0, head),
    name.slice(name.length - (most - 1 - head)),
  ]);
  ends.sort(([a], [b]) => Math.abs(a.length - most / 2) - Math.abs(b.length - most / 2));
  const isOwn = ([head, tail]) =>
    others.every((other) => other === name || !(other.startsWith(head) && other.endsWith(tail)));
  return (ends.find(isOwn) ?? ends[0]).join("…");
}
