// Runs side by side: their totals, curves, settings and samples.

const CHARTS = {
  reward: {title: "Reward", large: true, linear: true},
  loss: {title: "Loss", large: true},
  eval_loss: {title: "Validation loss", large: true},
  lr: {title: "Learning rate", fromZero: true},
  grad_norm: {title: "Gradient norm", logY: true},
  tokens_per_s: {title: "Tokens a second", fromZero: true},
  peak_gib: {title: "Peak memory, GiB", fromZero: true},
  margin: {title: "Reward margin"},
  accuracy: {title: "Reward accuracy"},
  eval_margin: {title: "Validation margin"},
  eval_accuracy: {title: "Validation accuracy"},
  eval_cut_off: {title: "Share of replies cut off", fromZero: true},
  completion_tokens: {title: "Tokens in a completion", fromZero: true},
  entropy: {title: "Entropy", fromZero: true},
  kl: {title: "KL divergence from the start", fromZero: true},
  reward_std: {title: "Rewards' standard deviation", fromZero: true},
  equal_rewards: {title: "Share of groups with equal rewards", fromZero: true},
  truncated: {title: "Share of completions cut off", fromZero: true},
  logprob_gap: {title: "Largest gap between sampler and trainer", fromZero: true},
  rollout_s: {title: "Seconds of rollouts in a step", fromZero: true},
  balance_loss: {title: "Experts' balance loss"},
};

// The fields of the scores that validation gave to replies, such as eval_exact.
function scoreFields(runs) {
  const replies = runs.flatMap(({replies}) => [...replies.before, ...replies.after]);
  const fields = replies.flatMap(({scores}) => Object.keys(scores).map((name) => `eval_${name}`));
  return [...new Set(fields)].filter((field) => runs.some((run) => field in run.series));
}
const scoreName = (field) => field.slice("eval_".length);

function medianOf(series) {
  const values = series.points.map((point) => point[2]).sort((a, b) => a - b);
  return values[values.length >> 1];
}

function totalsTable(runs) {
  const name = (run) => {
    const onclick = ({currentTarget}) => {
      run.hidden = !run.hidden;
      currentTarget.setAttribute("aria-pressed", !run.hidden);
      redraw();
    };
    return html("button", {onclick, "aria-pressed": true}, dot(run.paint), run.name);
  };
  const steps = ({steps, settings}) => [whole(steps),
    settings?.steps > steps && html("small", {}, ` of ${whole(settings.steps)}`)];
  const of = (field, show) => ({series}) => series[field] && show(series[field]);
  const best = (s) => [fixed(s.least, 4), html("small", {}, ` at ${whole(s.least_step)}`)];
  const highest = (s) => [fixed(s.most, 3), html("small", {}, ` at ${whole(s.most_step)}`)];
  return table(
    [
      ["Run", name, "text"],
      ["Steps", steps],
      ["Skipped", ({skipped}) => (skipped ? html("span", {class: "bad"}, whole(skipped)) : null)],
      ["Tokens", (run) => count(run.tokens)],
      ["Last reward", of("reward", (s) => fixed(s.last, 3))],
      ["Last loss", of("loss", (s) => fixed(s.last, 4))],
      ["Best validation", of("eval_loss", best)],
      ...scoreFields(runs).map((field) => [`Best ${scoreName(field)}`, of(field, highest)]),
      ["Median tokens/s", of("tokens_per_s", (s) => count(medianOf(s)))],
      ["Peak GiB", of("peak_gib", (s) => fixed(s.most, 2))],
    ],
    runs);
}

// What differs among the runs comes first.
function settingsTable(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings ?? {})))];
  const text = (run, key) => {
    const value = run.settings?.[key];
    if (typeof value === "number" && value >= 1e4) return whole(value);
    return value == null || typeof value === "string" ? value : JSON.stringify(value);
  };
  const differs = (key) => runs.some((run) => text(run, key) !== text(runs[0], key));
  const rows = keys.filter((key) => key !== "version").sort((a, b) => differs(b) - differs(a));
  const columns = runs.map((run) => [[dot(run.paint), run.name], (key) => text(run, key), "text"]);
  const heading = ["", (key) => html(differs(key) ? "b" : "small", {}, key), "text"];
  return rows.length > 0 &&
    html("details", {class: "card"}, html("summary", {}, "Settings"),
      table([heading, ...columns], rows));
}

function samplesCard(run) {
  const sample = ({prompt, text, step}) => html("div", {style: "margin-top:10px"},
    html("p", {}, step != null && `step ${step}: `, prompt), html("pre", {}, text));
  return run.samples.length > 0 &&
    card([dot(run.paint), run.name], html("small", {}, "samples"), run.samples.map(sample));
}

const verbatim = (value) => (value == null ? null : html("pre", {}, value));

// A reply with the turns before it, and its scores.
function scoredReply({history, completion, scores, stop}) {
  const score = ([name, value]) => Number.isFinite(value) &&
    html("small", {class: value >= 1 ? "good" :
        value <= 0                   ? "bad" :
                                       ""},
      `${name} ${number(value)}`);
  const turn = ({role, content, tool_calls: calls}) => {
    const said = typeof content === "string" ? content : JSON.stringify(content);
    return [html("small", {}, String(role)), verbatim(said + (calls ? JSON.stringify(calls) : ""))];
  };
  const marks =
    [Object.entries(scores).map(score), stop === "length" && html("small", {}, "cut off")];
  return [
    (history ?? []).map(turn), history && html("small", {}, "assistant"), verbatim(completion),
    html("div", {class: "legend"}, marks)
  ];
}

// One prompt's completions, from the first step and from the last.
function rolloutsCard(run) {
  const columns = [
    ["Completion", scoredReply, "text"],
    ["Reward", ({reward}) => (reward == null ? null : fixed(reward, 3))],
    ["Advantage", ({advantage}) => (advantage == null ? null : fixed(advantage, 2))],
  ];
  const group = (list) => list.length > 0 &&
    card([dot(run.paint), run.name], html("small", {}, `rollouts of step ${whole(list[0].step)}`),
      verbatim(list[0].prompt),
      list[0].expected != null && html("small", {}, `Expected: ${list[0].expected}`),
      html("div", {class: "rollouts"}, table(columns, list)));
  const groups = present([run.rollouts.before, run.rollouts.after].map(group));
  return groups.length > 0 && grid(420, groups);
}

// The same prompts, answered before and after training.
function repliesCard(run) {
  const {before, after} = run.replies;
  const reply = (list) => (first, i) =>
    (list[i]?.prompt === first.prompt ? scoredReply(list[i]) : null);
  const heading = (name, list) => `${name}: step ${whole(list[0]?.step ?? 0)}`;
  const columns = [
    ["Prompt", ({prompt}) => verbatim(prompt)],
    ["Expected", ({expected}) => verbatim(expected)],
    [heading("Before", before), reply(before)],
    [heading("After", after), reply(after)],
  ];
  return before.length > 0 &&
    card([dot(run.paint), run.name], html("small", {}, "replies to validation prompts"),
      html("div", {class: "replies"}, table(columns, before)));
}

function runsSection(runs) {
  const scores = scoreFields(runs);
  const scoreChart = (field) =>
    ({title: `Score: ${scoreName(field)}`, large: true, linear: true, fromZero: true});
  const charts = {...CHARTS, ...Object.fromEntries(scores.map((f) => [f, scoreChart(f)]))};
  let byTokens = false, logLoss = false, zoomed = null;
  const zoom = (span) => {
    zoomed = span;
    redraw();
  };
  const chart = (field) => {
    const {title = field, large, linear, ...axis} =
      Object.hasOwn(charts, field) ? charts[field] : {};
    const draw = (width) => {
      const shown = runs.filter((run) => !run.hidden);
      const lines = shown.filter((run) => Object.hasOwn(run.series, field)).map((run) => ({
        ...run,
        points: run.series[field].points.map(([step, tokens, value, low = value, high = value]) =>
                                               ({at: byTokens ? tokens : step, value, low, high})),
      }));
      const span = zoomed ?? [0, largest(shown.map((run) => (byTokens ? run.tokens : run.steps)))];
      const unit = (at) => (byTokens ? `${count(at)} tokens` : `step ${whole(at)}`);
      const isLoss = large && !linear;
      return lineChart(
        width, large ? 260 : 160, lines, {span, unit, zoom}, isLoss ? {logY: logLoss} : axis);
    };
    return card(title, null, figure(draw));
  };
  const found = new Set(runs.flatMap((run) => Object.keys(run.series)));
  const fields =
    [...new Set([...Object.keys(charts).filter((field) => found.has(field)), ...found])];
  const isLarge = (field) => charts[field]?.large;

  const controls = [
    html("small", {}, "Drag to zoom, and double-click to go back"),
    choice(["Steps", "Tokens"],
      (unit) => {
        byTokens = unit === "Tokens";
        zoom(null);
      }),
    choice(["Linear", "Log"],
      (kind) => {
        logLoss = kind === "Log";
        redraw();
      }),
  ];
  const samples = present(runs.map(samplesCard));
  return section("Training", controls, card(null, null, totalsTable(runs)),
    grid(420, fields.filter(isLarge).map(chart)),
    grid(260, fields.filter((field) => !isLarge(field)).map(chart)), settingsTable(runs),
    runs.map(repliesCard), runs.map(rolloutsCard), samples.length > 0 && grid(420, samples));
}
