// A plan: the ranked layouts, and the machine, memory and pipeline of the first.

function rankingTable(plans, machine) {
  const slowest = largest(plans.map((plan) => plan.step_s));
  const fullest = 1.03 * largest([machine.memory_gib, ...plans.map((plan) => plan.peak_gib)]);
  const gib = (amount) => `${fixed(amount, 1)} GiB`;
  const optional = (key, show) => (plan) => (plan[key] == null ? null : show(plan[key]));
  return table(
    [
      ["", (_, i) => html("small", {}, i + 1)],
      [
        "Layout",
        (plan, i) =>
          html(i ? "span" : "b", tipFor(() => plan.why), plan.layout.replaceAll(",", " ")),
        "text"
      ],
      ["Batch × accum", (plan) => `${plan.batch} × ${plan.accum}`],
      ["Recompute", (plan) => plan.recompute],
      ["Tokens/s", (plan) => count(plan.tokens_per_s)],
      ["Of peak", optional("utilization", percent)],
      ["In all", optional("total_s", duration)],
      ["Cost", optional("cost", count)],
      ["Step", (plan) => duration(plan.step_s)],
      ["", (plan) => bar(plan.time_s, slowest, {show: duration}), "wide"],
      ["GiB", (plan) => html("span", {class: plan.fits ? "" : "bad"}, fixed(plan.peak_gib, 1))],
      [
        "",
        (plan) => bar(plan.memory_gib, fullest, {show: gib, first: 3, limit: machine.memory_gib}),
        "wide"
      ],
    ],
    plans);
}

function partsTable(parts, show, first) {
  const rows = Object.entries(parts), amounts = Object.values(parts);
  return table(
    [
      ["", ([name]) => name, "text"],
      [
        "",
        ([name, amount], i) => bar({[name]: amount}, largest(amounts), {show, first: first + i}),
        "long"
      ],
      ["", ([, amount]) => show(amount)],
      ["", ([, amount]) => html("small", {}, percent(amount / sum(amounts)))],
    ],
    rows);
}

// A row for each stage. Later chunks of a stage are paler, and the gaps are the bubble.
function timeline(width, passes) {
  const stages = [...Map.groupBy(passes, (pass) => pass.stage)].sort(([a], [b]) => a - b);
  const row = Math.max(4, Math.min(26, Math.floor(340 / stages.length))),
        height = row * stages.length + 22;
  const x = scale([0, largest(passes.map((pass) => pass.end_s))], [58, width - 20]);
  const chunks = largest(passes.map((pass) => pass.chunk)) + 1;
  const rows = stages.map(([stage, own], i) => {
    const y = i * row, tall = row - (row > 8 ? 3 : 1);
    const span = (pass) => x(pass.end_s) - x(pass.start_s);
    const outline = (pass) => {
      const wide = span(pass) - Math.min(1, span(pass) / 5);
      return `M${x(pass.start_s).toFixed(2)} ${y}h${wide.toFixed(2)}v${tall}h${
        (-wide).toFixed(2)}z`;
    };
    const kinds = [...Map.groupBy(own, (pass) => `${pass.backward} ${pass.chunk}`).values()];
    const describe = (event) => {
      const at = x.valueAt(event.clientX - chart.getBoundingClientRect().left);
      const pass = own.find(({start_s, end_s}) => start_s <= at && at <= end_s);
      return pass &&
        `stage ${stage}, chunk ${pass.chunk}: ${
          pass.backward ? "backward" : "forward"} of micro-batch ${pass.micro_batch + 1}, ${
          duration(pass.end_s - pass.start_s)}`;
    };
    return svg("g", tipFor(describe),
      i % Math.ceil(13 / row) === 0 && label(50, y + tall / 2 + 4, `stage ${stage}`, "end"),
      kinds.map((alike) => svg("path", {
        d: alike.map(outline).join(""),
        fill: color(alike[0].backward ? 1 : 0),
        opacity: 1 - (0.45 * Math.floor(alike[0].chunk / stages.length) * stages.length) / chunks,
      })),
      row > 14 &&
        own.filter((pass) => span(pass) > 15)
          .map((pass) => label(x(pass.start_s) + span(pass) / 2, y + tall / 2 + 3.5,
                 pass.micro_batch + 1, "middle", "inverse")));
  });
  const ticks = x.ticks(width / 110).map((at) => label(x(at), height - 5, at ? duration(at) : "0"));
  const chart = svg("svg", {width, height, class: "timeline"}, rows, ticks);
  return chart;
}

function planSection({name, model, seq, global_batch, machine, plans, passes}) {
  const about = `${model} on ${plural(machine.devices, "device")} of ${machine.name}; ${
    plural(global_batch, "row")} of ${whole(seq)} tokens a step. Predicted, not measured.`;
  const [best] = plans;
  if (!best) return section(`Plan: ${name}`, null, html("p", {}, about));
  const micros = largest(passes.map((pass) => pass.micro_batch)) + 1;
  const abridged = micros < best.accum &&
    html("small", {}, `cut to ${micros} of its ${whole(best.accum)} micro-batches`);
  const verdict = `${fixed(best.peak_gib, 1)} of ${fixed(machine.memory_gib, 1)} GiB${
    best.fits ? "" : ": it does not fit"}`;
  return section(`Plan: ${name}`, html("small", {}, about),
    card(plans.length > 1 ? "Layouts, fastest first" : "Layout",
      [
        legend(Object.keys(best.time_s)), html("small", {}, "│"),
        legend(Object.keys(best.memory_gib), 3)
      ],
      rankingTable(plans, machine),
      best.command && machine.can_run !== false &&
        html("pre", {style: "margin-top:10px"}, best.command)),
    grid(420,
      card("Machine", html("small", {}, machine.name), figure((width) => topology(width, machine))),
      card("Memory of the fullest device", html("small", {class: best.fits ? "" : "bad"}, verdict),
        partsTable(best.memory_gib, (amount) => `${fixed(amount, 1)} GiB`, 3),
        html("header", {style: "margin-top:16px"}, html("h3", {}, "Time of a step"),
          html("small", {}, duration(best.step_s))),
        partsTable(best.time_s, duration, 0))),
    passes.length > 0 &&
      card("Pipeline", [abridged, legend(["forward", "backward"])],
        figure((width) => timeline(width, passes))));
}
