// A run's profile: each operation under the device's two ceilings.

// An operation without FLOPs can't be drawn on the roofline, and appears only in the table.
function roofline(width, profile, paint, total) {
  const height = 340, {flops_per_s: peak, bytes_per_s: bandwidth} = profile,
        ridge = peak / bandwidth;
  const points =
    profile.operations.filter(({flops, bytes, seconds}) => flops > 0 && bytes > 0 && seconds > 0)
      .map((op) => ({...op, intensity: op.flops / op.bytes, rate: op.flops / op.seconds}));
  if (!(ridge > 0 && ridge < Infinity)) return svg("svg", {width, height});
  const intensities = [ridge, ...points.map((point) => point.intensity)];
  const xs = [smallest(intensities) / 3, largest(intensities) * 4];
  const rates = [peak, xs[0] * bandwidth, ...points.map((point) => point.rate)];
  const ys = [smallest(rates) / 2, largest(rates) * 2.2];
  const {x, y, box, marks} =
    axes(width, height, xs, ys, {logX: true, logY: true, showY: number, foot: 16});

  const roof = [[x(xs[0]), y(xs[0] * bandwidth)], [x(ridge), y(peak)], [box.right, y(peak)]];
  const slope = (180 / Math.PI) * Math.atan2(roof[1][1] - roof[0][1], roof[1][0] - roof[0][0]);
  const ceilings = [
    svg("path", {
      d: path([...roof, [box.right, box.bottom], [box.left, box.bottom]]),
      fill: paint,
      opacity: 0.06
    }),
    svg("path", {class: "curve", d: path(roof), stroke: "var(--ink)"}),
    label(box.right, y(peak) - 8, `${inUnits(peak, "FLOP/s")} in ${profile.precision}`, "end",
      "strong"),
    svg("g", {transform: `translate(${roof[1]}) rotate(${slope})`},
      label(-16, -8, inUnits(bandwidth, "B/s"), "end", "strong")),
  ];

  // Labels are placed for the slowest operations first, wherever they cover nothing.
  const radius = (point) => 3 + 13 * Math.sqrt(point.seconds / total);
  const taken =
    points.map((p) => ({x: x(p.intensity), y: y(p.rate), dx: radius(p), dy: radius(p)}));
  const isFree = (a) => a.x - a.dx > box.left && a.x + a.dx < width && a.y + a.dy < box.bottom &&
    taken.every((b) => Math.abs(a.x - b.x) >= a.dx + b.dx || Math.abs(a.y - b.y) >= a.dy + b.dy);
  const circles = points.map((point, i) => {
    const {x: cx, y: cy, dx: r} = taken[i], dx = 3.1 * point.name.length, dy = 6;
    const place = [[r + dx + 4, 0], [0, r + dy + 3], [-r - dx - 4, 0], [0, -r - dy - 3]]
                    .map(([right, down]) => ({x: cx + right, y: cy + down, dx, dy}))
                    .find(isFree);
    if (place) taken.push(place);
    const about = `${point.name}: ${inUnits(point.rate, "FLOP/s")}, ${
      percent(point.seconds / total)} of the time`;
    return [
      svg("circle", {
        cx,
        cy,
        r,
        fill: paint,
        "fill-opacity": 0.75,
        stroke: "var(--card)",
        ...tipFor(() => about)
      }),
      place && label(place.x, place.y + 4, point.name, "middle", "strong"),
    ];
  });
  const caption = label((box.left + box.right) / 2, height - 3, "FLOP for each byte moved");
  return svg("svg", {width, height, class: "roofline"}, marks, ceilings, circles, caption);
}

function profileSection({name, paint, index, profile}) {
  const operations = profile.operations.sort((a, b) => b.seconds - a.seconds);
  const total = sum(operations.map((op) => op.seconds)), shown = operations.slice(0, 11);
  const least = (op) =>
    Math.max(op.flops / (op.flops_per_s ?? profile.flops_per_s), op.bytes / profile.bytes_per_s);
  const rows = table(
    [
      ["Operation", (op) => op.name, "text"],
      [
        "", (op) => bar({[op.name]: op.seconds}, shown[0].seconds, {show: duration, first: index}),
        "wide"
      ],
      ["Share", (op) => percent(op.seconds / total)],
      ["Calls", (op) => whole(op.calls)],
      ["Of its ceiling", (op) => percent(least(op) / op.seconds)],
    ],
    shown);
  const rest = sum(operations.slice(shown.length).map((op) => op.seconds));
  return section(`Profile of ${name}`,
    html("small", {}, `${duration(total)} on ${profile.device}, in ${profile.phase}`),
    grid(420,
      card("Roofline", html("small", {}, "FLOP/s; larger circles take more time"),
        figure((width) => roofline(width, profile, paint, total))),
      card("Where the time goes",
        rest > 0 && html("small", {}, `the others take ${percent(rest / total)}`), rows)));
}
