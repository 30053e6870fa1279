"use strict";
// Values under the pointer, a finger or the arrow keys. Everything shown is set as text.
const chartHover = (() => {
  const NOTE_REACH_PIXELS = 7;
  const element = (tag, text = "", className = "") =>
    Object.assign(document.createElement(tag), { textContent: text, className });
  const cursor = element("div", "", "cursor");
  const box = element("div", "", "hover");
  box.setAttribute("role", "status");
  cursor.hidden = box.hidden = true;
  document.body.append(cursor, box);

  // The chart, how far across its plot (0 to 1), and the height in the window; null while nothing is pointed at.
  let spot = null;
  let parsed = { text: null, data: null };

  function dataOf(chart) {
    const text = chart.dataset.hover;
    if (parsed.text !== text) parsed = { text, data: JSON.parse(text) };
    return parsed.data;
  }

  const plotOf = (chart) => chart.querySelector(".axis").getBoundingClientRect();

  function formatValue(value, unit) {
    if (unit === "share") return `${value}%`;
    if (unit === "count") return value.toLocaleString("en");
    return value < 1024 ? `${value} MiB` : `${(value / 1024).toFixed(2)} GiB`;
  }

  function formatTime(data, seconds) {
    if (data.start === null) {
      const clock = new Date(seconds * 1000).toISOString().slice(14, 19);
      return seconds < 3600 ? `+${clock.replace(/^0/, "")}` : `+${Math.floor(seconds / 3600)}:${clock}`;
    }
    const stamp = new Date((data.start + seconds) * 1000).toISOString().replace("T", " ");
    return `${data.seconds < 86400 ? stamp.slice(11, 19) : stamp.slice(5, 16)} UTC`;
  }

  function row(label, value, swatchStyle) {
    const line = element("div");
    const swatch = swatchStyle && spot.chart.querySelector(`.swatch .${swatchStyle}`);
    if (swatch) line.append(swatch.parentNode.cloneNode(true));
    line.append(element("span", label), element("span", value));
    return line;
  }

  function content(data, pointed, reach) {
    const stepBefore = (time) => data.spans.findLastIndex(([start]) => start < time);
    const under = data.spans.findIndex(([start, end]) => start <= pointed && (pointed < end || end >= data.seconds));
    // A failing step can be narrower than a pixel, so a pointer need only be near it.
    const distance = (time) => (stepBefore(time) === under ? 0 : spot.y === null ? Infinity : Math.abs(time - pointed));
    const [failure] = data.failures.filter((time) => distance(time) <= reach).sort((a, b) => distance(a) - distance(b));
    const [index, seconds] = failure === undefined ? [under, pointed] : [stepBefore(failure), failure];
    const known = index >= 0;
    const time = failure ?? (known ? Math.max(data.spans[index][0], 0) : seconds);
    const rows = [row(formatTime(data, time), known ? data.phases[index] : "no data")];
    for (const series of known ? data.series : []) {
      const value = series.values[index];
      if (value !== null) rows.push(row(series.label, formatValue(value, series.unit), series.swatch));
    }
    const notes = data.notes.filter(([time]) => Math.abs(time - seconds) <= reach).slice(-3);
    // Steps come largest first, and a step's time is its start.
    const step = failure === undefined && data.steps.find(([time]) => distance(time + 0.001) <= reach);
    const texts = [data.mixes[index], step?.[1], ...notes.map(([, text]) => text)];
    return [...rows, ...texts.filter(Boolean).map((text) => element("p", text))];
  }

  function draw() {
    if (spot && !spot.chart.isConnected) spot = null;
    cursor.hidden = box.hidden = !spot;
    if (!spot) return;
    const data = dataOf(spot.chart);
    const plot = plotOf(spot.chart);
    const frame = spot.chart.getBoundingClientRect();
    const x = plot.left + spot.across * plot.width;
    box.replaceChildren(...content(data, spot.across * data.seconds, (NOTE_REACH_PIXELS / plot.width) * data.seconds));
    Object.assign(cursor.style, { left: `${x}px`, top: `${frame.top}px`, height: `${plot.top - frame.top}px` });
    const fitsRight = x + 14 + box.offsetWidth < document.documentElement.clientWidth;
    const top = Math.min((spot.y ?? frame.top) + 14, innerHeight - box.offsetHeight - 8);
    box.style.left = `${fitsRight ? x + 14 : Math.max(x - 14 - box.offsetWidth, 4)}px`;
    box.style.top = `${Math.max(top, 8)}px`;
  }

  function hide() {
    spot = null;
    draw();
  }

  function point(event) {
    const chart = event.target.closest?.(".chart");
    const plot = chart && plotOf(chart);
    const across = chart ? (event.clientX - plot.left) / plot.width : -1;
    spot = across >= 0 && across <= 1 ? { chart, across, y: event.clientY } : null;
    draw();
  }

  function step(event) {
    if (event.key === "Escape") return hide();
    const chart = event.target.closest?.(".chart");
    if (!chart || event.altKey || event.metaKey || event.ctrlKey) return;
    const data = dataOf(chart);
    const middles = data.spans.map(([start, end]) => (Math.max(start, 0) + Math.min(end, data.seconds)) / 2 / data.seconds);
    const here = spot?.chart === chart ? spot.across : Infinity;
    const across = {
      ArrowLeft: middles.filter((middle) => middle < here).pop() ?? middles[0],
      ArrowRight: middles.find((middle) => middle > here) ?? middles.at(-1),
      Home: middles[0],
      End: middles.at(-1),
    }[event.key];
    if (across === undefined) return;
    event.preventDefault();
    spot = { chart, across, y: null };
    draw();
  }

  document.addEventListener("pointermove", point);
  document.addEventListener("pointerdown", point);
  document.addEventListener("keydown", step);
  document.addEventListener("focusout", () => spot?.y === null && hide());
  document.documentElement.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hide());
  addEventListener("scroll", () => {
    const frame = spot?.chart.getBoundingClientRect();
    if (spot && spot.y !== null && (spot.y < frame.top || spot.y > frame.bottom)) spot = null;
    draw();
  });
  return { draw };
})();
