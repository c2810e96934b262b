const LEFT = 48, TOP = 8, BOTTOM = 20, SHORTEST_SPAN = 60;

function shape(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 10].find((step) => step * power >= value);
}

/** Draws one field of the moments, with `label` for the values on its axis. */
export function drawChart(svg, moments, field, label) {
  const { width, height } = svg.getBoundingClientRect();
  const end = moments.at(-1)?.time ?? Date.now() / 1000;
  const start = Math.min(moments[0]?.time ?? end, end - SHORTEST_SPAN);
  const highest = roundUp(Math.max(1, ...moments.map((moment) => moment[field])));
  const x = (time) => LEFT + ((width - LEFT) * (time - start)) / (end - start);
  const y = (value) => TOP + (height - TOP - BOTTOM) * (1 - value / highest);
  const points = moments.map((moment) => `${x(moment.time)},${y(moment[field])}`).join(" ");
  const clock = (time, anchor) =>
    shape("text", { x: x(time), y: height - 4, "text-anchor": anchor }, new Date(1000 * time).toLocaleTimeString());
  svg.replaceChildren(
    ...[0, highest / 2, highest].flatMap((value) => [
      shape("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
    ]),
    shape("polygon", { points: `${x(moments[0]?.time ?? end)},${y(0)} ${points} ${x(end)},${y(0)}` }),
    shape("polyline", { points }),
    clock(start, "start"),
    clock(end, "end"),
  );
}
