const {runs, plans} = JSON.parse(document.getElementById("data").textContent);
runs.forEach(
  (run, index) => Object.assign(run, {index, paint: color(index), dashed: index % 16 >= 8}));

const names = [...new Set([...runs, ...plans].map((each) => each.name))];
const title = names.length > 4 ? plural(names.length, "folder") : names.join(", ");
const theme = choice(["Auto", "Light", "Dark"], (name) => {
  document.documentElement.style.colorScheme = name === "Auto" ? "" : name.toLowerCase();
});
document.title = `weft: ${title}`;
fill(document.body, {}, [
  html("header", {}, html("h1", {}, "weft ", html("span", {}, title)), theme),
  runs.length > 0 && runsSection(runs),
  runs.filter((run) => run.profile).map(profileSection),
  plans.map(planSection),
  tip,
]);

let drawnWidth = 0;
function fit() {
  if (drawnWidth === document.body.clientWidth) return;
  drawnWidth = document.body.clientWidth;
  redraw();
}
addEventListener("resize", fit);
fit();
