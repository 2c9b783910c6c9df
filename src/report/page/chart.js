// Axes, and the chart of values over a run.

// Maps [low, high] onto the pixels [from, to].
function scale([low, high], [from, to], logarithmic = false) {
  const [forth, back] = logarithmic ? [Math.log10, (v) => 10 ** v] : [(v) => v, (v) => v];
  let [a, b] = [forth(low), forth(high)];
  if (!(b - a > 1e-6 * Math.abs(a))) {
    const room = Math.abs(a) / 10 || 1;
    [a, b] = [a - room, b + room];
  }
  const place = (value) => from + ((forth(value) - a) / (b - a)) * (to - from);
  place.valueAt = (pixel) => back(a + ((pixel - from) / (to - from)) * (b - a));
  place.ticks = (wanted, leastGap = 0) => {
    if (logarithmic && b - a > 1) {
      const stride = Math.ceil((b - a) / wanted), first = Math.floor(a);
      const factors = 3 * (b - a) <= wanted + 2 ? [1, 2, 5] : [1];
      return range(Math.ceil((b - first) / stride) + 1)
        .flatMap((i) => factors.map((factor) => factor * 10 ** (first + i * stride)))
        .filter((value) => forth(value) >= a && forth(value) <= b);
    }
    const rough = Math.max((back(b) - back(a)) / wanted, leastGap);
    const unit = 10 ** Math.floor(Math.log10(rough));
    const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= 0.8 * rough);
    const first = Math.ceil(back(a) / gap);
    return range(Math.floor(back(b) / gap + 1e-9) - first + 1).map((i) => (first + i) * gap);
  };
  return place;
}

// A plot's scales, grid and tick labels.
function axes(width, height, xs, ys, {logX, logY, showX = count, showY = count, gapX, foot = 0}) {
  const box = {left: 48, right: width - 14, top: 8, bottom: height - 22 - foot};
  const x = scale(xs, [box.left, box.right], logX), y = scale(ys, [box.bottom, box.top], logY);
  const marks = [
    y.ticks(Math.max(3, height / 55))
      .map((value) => [svg("line",
                         {class: "rule", x1: box.left, x2: box.right, y1: y(value), y2: y(value)}),
             label(box.left - 7, y(value) + 4, showY(value, 6), "end"),
  ]),
    x.ticks(Math.max(3, width / 100), gapX).map((v) => label(x(v), box.bottom + 17, showX(v, 7))),
  ];
  return {x, y, box, marks};
}

const path = (points) =>
  points.map(([x, y], i) => `${i ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`).join("");

// Points that fall within a few pixels become one: their mean, and the band that holds them all.
function gatherPoints(points, span) {
  const cells = Map.groupBy(points, ({at}) => Math.floor(at / span));
  return [...cells.values()].map((cell) => ({
    at: sum(cell.map((point) => point.at)) / cell.length,
    value: sum(cell.map((point) => point.value)) / cell.length,
    low: smallest(cell.map((point) => point.low)),
    high: largest(cell.map((point) => point.high)),
  }));
}

function drawLine({points, paint, dashed}, x, y) {
  const along = (key) => points.map((point) => [x(point.at), y(point[key])]);
  const few = points.length <= 24;
  return [
    svg(
      "path", {d: path([...along("high"), ...along("low").reverse()]), fill: paint, opacity: 0.2}),
    svg("path", {
      class: "curve",
      d: path(along("value")),
      stroke: paint,
      "stroke-dasharray": dashed ? "5 4" : "none"
    }),
    few && along("value").map(([cx, cy]) => svg("circle", {cx, cy, r: 2.6, fill: paint})),
  ];
}

// Each line is {name, paint, dashed, points}; a point is {at, value, low, high}. `view` has the
// `span` of the x axis, its `unit`, and `zoom(span)`.
function lineChart(width, height, all, view, {logY, fromZero}) {
  const [start, end] = view.span;
  const lines = all.flatMap((line) => {
    const seen = line.points.filter((p) => p.at >= start && p.at <= end && (!logY || p.low > 0));
    const points = gatherPoints(seen, (2.5 * (end - start)) / width || 1);
    return points.length > 0 ? [{...line, points}] : [];
  });
  if (lines.length === 0)
    return svg("svg", {width, height}, label(width / 2, height / 2, "no values here"));
  const points = lines.flatMap((line) => line.points);
  const low = smallest(points.map((p) => p.low)), high = largest(points.map((p) => p.high));
  const ys = logY ? [low, high] :
    fromZero      ? [Math.min(0, low), 1.08 * high] :
                    [low - 0.04 * (high - low), high];
  const {x, y, box, marks} = axes(width, height, view.span, ys, {logY, gapX: 1});

  // Pointing reads the values, and dragging zooms.
  const band =
    svg("rect", {y: box.top, height: box.bottom - box.top, fill: "var(--soft)", opacity: 0.3});
  const pixelOf = (event) =>
    Math.min(box.right, Math.max(box.left, event.clientX - chart.getBoundingClientRect().left));
  let pressed = null;
  const onpointermove = (event) => {
    const pixel = pixelOf(event), at = x.valueAt(pixel), other = pressed ?? pixel;
    fill(band, {x: Math.min(pixel, other), width: Math.abs(pixel - other) + 1}, []);
    const rows = lines.map(({name, paint, points}) => {
      const near = points.reduce((a, b) => (Math.abs(b.at - at) < Math.abs(a.at - at) ? b : a));
      const where = html("small", {}, ` ${name}, ${view.unit(near.at)}`);
      return html("div", {}, dot(paint), html("b", {}, count(near.value, 4)), where);
    });
    showTip(event, rows);
  };
  const chart = svg("svg", {
    width,
    height,
    onpointermove,
    class: "lines",
    onpointerdown: (event) => {
      pressed = pixelOf(event);
    },
    onpointerup: (event) => {
      const ends = [pressed ?? pixelOf(event), pixelOf(event)].sort((a, b) => a - b);
      pressed = null;
      if (ends[1] - ends[0] > 6) view.zoom(ends.map(x.valueAt));
    },
    onpointerleave: () => {
      pressed = null;
      band.setAttribute("width", 0);
      tip.replaceChildren();
    },
    ondblclick: () => view.zoom(null),
  },
    marks, lines.map((line) => drawLine(line, x, y)), band);
  return chart;
}
