// A machine: the network above, and the inside of one node below.

const MOST_DRAWN = 16;

function block(x, y, width, text, paint = "var(--wire)") {
  return [
    svg("rect", {
      x: x - width / 2,
      y: y - 11,
      width,
      height: 22,
      rx: 5,
      stroke: paint,
      style: `fill:color-mix(in srgb, ${paint} 16%, var(--card))`
    }),
    label(x, y + 4, text, "middle", "strong"),
  ];
}
const wire = (d, paint) => svg("path", {d, class: "wire", style: paint ? `stroke:${paint}` : ""});
const drawn = (amount, most = MOST_DRAWN) => Math.max(1, Math.min(Math.floor(amount), most));
// The middles of `amount` equal parts of [from, to].
const spread = (amount, from, to) =>
  range(amount).map((i) => from + ((i + 0.5) * (to - from)) / amount);

function topology(room, machine) {
  const width = Math.max(room, 520), left = 12, right = width - 150, middle = (left + right) / 2;
  const {devices_per_node: perNode, nic, pci, peer} = machine;
  const wires = [], blocks = [];
  const aside = (y, first, second) => blocks.push(
    label(right + 24, y - 2, first, "start", "strong"), label(right + 24, y + 12, second, "start"));
  const speed = (link) => inUnits(link.bytes_per_s, "B/s");
  let y = 16;

  const networked = machine.nodes > 1;
  if (networked) {
    // Each tier that the job outgrows, and then the one that joins all.
    const tiers =
      machine.tiers.filter((tier) => tier.devices > 0 && tier.devices < machine.devices);
    let above = [];
    for (const tier of [{devices: machine.devices}, ...tiers.reverse()]) {
      const amount = Math.ceil(machine.devices / tier.devices),
            xs = spread(drawn(amount, 8), left, right);
      above = link(above, xs, y - 44, y);
      blocks.push(xs.map((x) => block(x, y, (right - left) / xs.length - 8,
                           amount > 1 ? "group" : "network", color(2))));
      const rails = machine.rails > 1 ? plural(machine.rails, "rail") : "one fabric";
      if (amount === 1) aside(y, plural(machine.devices, "device"), rails);
      else
        aside(y, `${whole(amount)} groups of ${whole(tier.devices)}`,
          tier.oversubscription > 1 ? `${number(tier.oversubscription)}:1 oversubscribed` :
                                      "full bandwidth up");
      y += 44;
    }
    const xs = spread(drawn(machine.nodes), left, right),
          size = Math.min(64, (right - left) / xs.length - 5);
    link(above, xs, y - 44, y);
    const name = (i) => (machine.nodes > MOST_DRAWN ? "…" : size > 50 ? `node ${i}` : i);
    blocks.push(xs.map((x, i) => block(x, y, size, name(i))));
    aside(y, plural(machine.nodes, "node"), `of ${plural(perNode, "device")}`);
    wires.push(svg("path", {
      fill: "var(--wire)",
      opacity: 0.16,
      d: path([
        [xs[0] - size / 2, y + 11], [xs[0] + size / 2, y + 11], [right + 8, y + 36],
        [left - 8, y + 36]
      ])
    }));
    y += 40;
  }

  // Joins each of `below` to the one of `above` that it lies under.
  function link(above, below, top, bottom) {
    if (above.length > 0) {
      const parent = (i) => above[Math.floor((i * above.length) / below.length)],
            half = (top + bottom) / 2;
      wires.push(below.map(
        (x, i) =>
          wire(`M${parent(i)} ${top + 11}C${parent(i)} ${half} ${x} ${half} ${x} ${bottom - 11}`)));
    }
    return below;
  }

  const top = y - 4, xs = spread(drawn(perNode), left, right),
        size = Math.min(52, (right - left) / xs.length - 5);
  y += 22;
  // Cards that are wired in a mesh, as Gaudi's are, have their network ports on board.
  const mesh = machine.wiring === "mesh", planes = mesh && nic ? nic.count / perNode : 0;
  if (nic && networked && !mesh) {
    const places = spread(drawn(nic.count, 32), left, right);
    blocks.push(places.map((x) => block(x, y, Math.min(52, (right - left) / places.length - 5),
                             places.length > 10 ? "" : "NIC", color(2))));
    wires.push(places.map((x) => wire(`M${x} ${y}v44`)));
    aside(y, plural(nic.count, "NIC"), `${inUnits(8 * nic.bytes_per_s, "bit/s")} each`);
    y += 44;
  }
  const sockets = spread(drawn(machine.sockets_per_node), left, right);
  blocks.push(
    sockets.map((x, i) => block(x, y, (right - left) / sockets.length - 5, `socket ${i}`)));
  wires.push(xs.map((x) => wire(`M${x} ${y}v44`)), wire(`M${sockets[0]} ${y}H${sockets.at(-1)}`));
  aside(
    y, plural(machine.sockets_per_node, "socket"), pci ? `PCIe, ${speed(pci)}` : "shared memory");
  y += 44;
  const cards = y;
  blocks.push(xs.map((x, i) => block(x, y, size, i, color(0))));
  aside(y, `${whole(perNode)} × ${machine.device}`.slice(0, 22),
    `${number(machine.memory_gib)} GiB each`);
  if (peer && perNode > 1) {
    const arc = (a, b) =>
      `M${a} ${y + 11}Q${(a + b) / 2} ${y + 24 + (80 * (b - a)) / (right - left)} ${b} ${y + 11}`;
    wires.push(xs.map((a, i) => (mesh ? xs.slice(i + 1).map((b) => wire(arc(a, b), color(0))) :
                                        wire(`M${a} ${y}v44`, color(0)))));
    y += 44;
    if (!mesh) blocks.push(block(middle, y, right - left - 5, "switch", color(0)));
    aside(y, mesh ? "A link for each pair" : "Device links", `${speed(peer)} each way`);
  }
  if (networked && planes >= 1) {
    y += 24;
    const ports = range(drawn(planes, 4)), port = (x, i) => x + 8 * (i - (ports.length - 1) / 2);
    for (const i of ports) {
      y += 28;
      wires.push(xs.map((x) => wire(`M${port(x, i)} ${cards}V${y}`, color(2))));
      blocks.push(block(middle, y, right - left - 5, `plane ${i}`, color(2)));
    }
    aside(
      y - 28, `${plural(planes, "port")} a card`, `${inUnits(8 * nic.bytes_per_s, "bit/s")} each`);
  }
  const outline = svg("rect",
    {class: "wire", x: left - 8, y: top, width: right - left + 16, height: y + 24 - top, rx: 8});
  return svg("svg", {width, height: y + 26, class: "topology"}, outline, wires, blocks);
}
