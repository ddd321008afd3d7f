// Zooming the plots, and copying Table 1. svg.py describes the plots' markup.
// In a notebook every result brings this script, so it listens on the document, and only once.
(() => {
  if (document.documentElement.classList.contains("jfm-script")) return;
  document.documentElement.classList.add("jfm-script");

  const UNITS = 10000, MOST_READINGS = 120, LEAST_DRAG = 8;
  const plots = new WeakMap();
  const percent = share => `${(100 * share).toFixed(2)}%`;
  const along = ([low, high], share) => low + share * (high - low);

  // Returns a plot's axes, points and view. The view is in the units of its curves.
  function stateOf(plot) {
    if (!plots.has(plot)) {
      const axes = JSON.parse(plot.dataset.axes);
      const width = plot.querySelector(".curves").viewBox.baseVal.width;
      const runs = [...plot.querySelectorAll(".curve:not(.dots)")]
        .flatMap(path => path.getAttribute("d").split("M").slice(1))
        .map(run => run.replace("h0", "").split(" ").map(point => point.split(",").map(Number)));
      const parts = [".ticks", ".readings"].map(name => plot.querySelector(name).innerHTML);
      const points = axes.kind === "frames" ? everyFrame(runs) : runs.flat();
      plots.set(plot, {axes, width, points, parts, from: 0, to: width, whole: false});
    }
    return plots.get(plot);
  }

  // A curve has only the ends of a level stretch. Frame i lies at 2i + 1.
  function everyFrame(runs) {
    const points = [];
    for (const run of runs) {
      run.forEach(([x, y], n) => {
        if (n && run[n - 1][1] === y) {
          for (let at = run[n - 1][0] + 2; at < x; at += 2) points.push([at, y]);
        }
        points.push([x, y]);
      });
    }
    return points;
  }

  function roundTicks(low, high, leastStep = 0, most = 6) {
    const rough = Math.max((high - low) / (most - 0.1), leastStep);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find(factor => factor * power >= rough);
    const decimals = Math.max(-Math.floor(Math.log10(step) + 1e-9), 0), ticks = [];
    for (let n = Math.ceil(low / step); n <= high / step; n++) {
      ticks.push([n * step, (n * step).toFixed(decimals)]);
    }
    return ticks;
  }

  // Returns the sweep of a frame's index, counted from 1, and its number there.
  function locate(sweeps, index) {
    let n = 0;
    while (n < sweeps.length - 1 && index >= sweeps[n][1]) index -= sweeps[n++][1];
    return [n + 1, sweeps[n][0] + index];
  }

  const frameName = (sweeps, index) => locate(sweeps, index).slice(sweeps.length < 2).join(":");

  function xTicks({kind, sweeps}, low, high) {
    if (kind === "linear") return roundTicks(low, high);
    const even = [1, 3, 5, 7].map(n => along([low, high], n / 8));
    if (kind === "log") return even.map(at => [at, String(+(10 ** at).toPrecision(3))]);
    if (kind === "resolution") {
      const decimals = even[0] ** -0.5 - even[3] ** -0.5 < 0.06 ? 3 : 2;
      return even.map(at => [at, (at ** -0.5).toFixed(decimals)]);
    }
    const first = Math.ceil(low), [sweep, frame] = locate(sweeps, first), shift = frame - first;
    const isOneSweep = sweep === locate(sweeps, Math.floor(high))[0];
    const round = () => roundTicks(low + shift, high + shift, 1, 5).map(([at]) => at - shift);
    const indices = new Set((isOneSweep ? round() : even).map(Math.round));
    return [...indices].map(at => [at, frameName(sweeps, at)]);
  }

  // Returns labels for the sweeps of which enough is in view.
  function sweepNames(sweeps, low, high) {
    let start = -0.5;
    return sweeps.length < 2 ? [] : sweeps.flatMap(([, count], n) => {
      const from = Math.max(start, low), to = Math.min(start += count, high);
      const share = (to - from) / (high - low);
      return share > 0.08 ? [[(from + to) / 2, (share > 0.22 ? "sweep " : "") + (n + 1)]] : [];
    });
  }

  function drawTicks(plot, {axes, width, from, to}, top, bottom) {
    const [left, right] = [from, to].map(at => along(axes.x, at / width));
    const [high, low] = [top, bottom].map(at => along(axes.y, 1 - at / UNITS));
    const across = at => percent((at - left) / (right - left));
    plot.querySelector(".ticks").innerHTML = [
      ...roundTicks(low, high).map(([value, label]) => {
        const at = percent((high - value) / (high - low));
        return `<line class="grid" x2="100%" y1="${at}" y2="${at}"/>` +
          `<text class="y" y="${at}" dx="-5" dy="4">${label}</text>`;
      }),
      ...xTicks(axes, left, right).map(([at, label]) =>
        `<rect class="tick" x="${across(at)}" y="100%" width="1" height="4"/>` +
        `<text class="x" x="${across(at)}" y="100%" dy="17">${label}</text>`),
      ...sweepNames(axes.sweeps, left, right).map(([at, label]) =>
        `<text class="name" x="${across(at)}" dy="-4">${label}</text>`),
    ].join("");
  }

  // Narrows the strips that show the values under the pointer to those in view.
  function clipReadings(readings, {from, to}) {
    let start = 0;
    for (const strip of readings.children) {
      const left = Math.max(start, from), right = Math.min(start += +strip.style.flexGrow, to);
      strip.style.flex = Math.max(right - left, 0);
      strip.className = left + right > from + to ? "far" : "";
    }
  }

  // Makes finer strips, down to single frames, or to the step by which the curve was thinned.
  function refineReadings(readings, {axes, from, to}, shown) {
    const size = axes.step * Math.ceil((to - from) / 2 / axes.step / MOST_READINGS);
    const digits = +axes.style.match(/\d/)[0], values = new Map(), strips = [];
    const text = y => {
      const value = along(axes.y, 1 - y / UNITS);
      return axes.style.endsWith("g") ? value.toPrecision(digits) : value.toFixed(digits);
    };
    for (const [x, y] of shown) {
      const n = Math.floor(x / 2 / size), [least, most] = values.get(n) ?? [y, y];
      values.set(n, [Math.min(least, y), Math.max(most, y)]);
    }
    for (let n = Math.floor(from / 2 / size); 2 * n * size < to; n++) {
      const first = Math.max(n * size, from / 2), last = Math.min((n + 1) * size, to / 2) - 1;
      const names = [...new Set([first, last])].map(at => frameName(axes.sweeps, at));
      const ends = [...new Set(values.get(n)?.map(text).reverse() ?? ["–"])];
      const strip = document.createElement("span");
      strip.style.flex = last - first + 1;
      strip.className = first + last > (from + to) / 2 ? "far" : "";
      strip.dataset.text =
        `frame${names[1] ? "s" : ""} ${names.join(" to ")}\n${axes.name} ${ends.join(" to ")}`;
      strips.push(strip);
    }
    readings.replaceChildren(...strips);
  }

  function draw(plot) {
    const state = stateOf(plot), {from, to, width, whole} = state;
    const readings = plot.querySelector(".readings"), isZoomed = to - from < width;
    const shown = state.points.filter(([x]) => from <= x && x <= to);
    let [top, bottom] = [0, UNITS];
    [plot.querySelector(".ticks").innerHTML, readings.innerHTML] = state.parts;
    if (isZoomed || whole) {
      const all = shown.map(([, y]) => y), usual = all.filter(y => 0 <= y && y <= UNITS);
      const fitted = whole || !usual.length ? all : usual;
      if (fitted.length) {
        [top, bottom] = [Math.min, Math.max].map(end => fitted.reduce((a, b) => end(a, b)));
        const margin = Math.max(0.06 * (bottom - top), UNITS / 50);
        [top, bottom] = [top - margin, bottom + margin];
      }
      drawTicks(plot, state, top, bottom);
    }
    if (isZoomed && state.axes.kind === "frames") refineReadings(readings, state, shown);
    else if (isZoomed) clipReadings(readings, state);
    const view = [from, top, to - from, bottom - top].join(" ");
    plot.querySelector(".curves").setAttribute("viewBox", view);
    plot.querySelector(".reset").hidden = !isZoomed;
    plot.querySelector(".whole")?.replaceChildren(whole ? "Hide" : "Show");
  }

  // The plots by frame share their axis, and so zoom together, to whole frames.
  function zoom(plot, from, to) {
    const {axes, width} = stateOf(plot), byFrame = axes.kind === "frames";
    const step = byFrame ? 2 * axes.step : 1, least = byFrame ? 2 * step : UNITS / 100;
    from = Math.max(step * Math.floor(Math.min(from, width - least) / step), 0);
    to = Math.min(Math.max(step * Math.ceil(to / step), from + least), width);
    for (const each of byFrame ? plot.parentNode.querySelectorAll("[data-axes]") : [plot]) {
      Object.assign(stateOf(each), {from, to});
      draw(each);
    }
  }

  // A finger drags as the mouse does. The style sheet leaves it to scroll up and down.
  document.addEventListener("pointerdown", down => {
    const area = down.target.closest?.(".jfm [data-axes] .area");
    if (!area || down.button || !down.isPrimary) return;
    const box = area.getBoundingClientRect(), dragging = new AbortController();
    const band = Object.assign(document.createElement("div"), {className: "band"});
    const shares = now => [down, now]
      .map(event => Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1))
      .sort((a, b) => a - b);
    const on = (name, act) => document.addEventListener(name, act, {signal: dragging.signal});
    const end = () => (dragging.abort(), band.remove());
    on("pointermove", now => {
      const [left, right] = shares(now);
      Object.assign(band.style, {left: percent(left), width: percent(right - left)});
      area.append(band);
    });
    on("pointercancel", end);
    on("pointerup", up => {
      end();
      if (Math.abs(up.clientX - down.clientX) < LEAST_DRAG) return;
      const {from, to} = stateOf(area.parentNode);
      zoom(area.parentNode, ...shares(up).map(share => along([from, to], share)));
    });
  });

  document.addEventListener("dblclick", ({target}) => {
    const area = target.closest?.(".jfm [data-axes] .area");
    if (area) zoom(area.parentNode, 0, Infinity);
  });

  document.addEventListener("click", ({target}) => {
    const button = target.closest?.(".jfm.result button"), plot = button?.closest(".plot");
    if (button?.matches(".reset")) zoom(plot, 0, Infinity);
    if (button?.matches(".whole")) {
      stateOf(plot).whole = !stateOf(plot).whole;
      draw(plot);
    }
    if (button?.dataset.zoom) {
      const [first, last] = button.dataset.zoom.split(" ").map(Number);
      const around = Math.max(last - first, 10), section = button.closest(".section");
      zoom(section.querySelector(".plot"), 2 * (first - around), 2 * (last + 1 + around));
      section.querySelector(".plots").scrollIntoView({block: "nearest"});
    }
    if (button?.matches(".copy")) {
      // Unlike navigator.clipboard, this needs no permission, and gives a table as well as text.
      getSelection().selectAllChildren(button.parentNode.querySelector(".scroll"));
      const isCopied = document.execCommand("copy");
      if (isCopied) getSelection().removeAllRanges();
      button.textContent = isCopied ? "Copied" : "Press Ctrl-C";
    }
  });

  // A later job has kept this report under a number, and taken the names of its files.
  if (document.getElementById("kept") && /\/report\.\d+\.html$/.test(location.pathname)) {
    document.getElementById("kept").hidden = false;
    document.getElementById("old")?.remove();
    document.title = `Old: ${document.title.replace(/^Old: /, "")}`;
    for (const link of document.querySelectorAll(".files a")) link.removeAttribute("href");
  }
})();
