// Draws a figure from the JSON beside it. The dashboard calls this again when that JSON has changed.
function draw(plot) {
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const axis = { automargin: true, gridcolor: "#e8ebef", zerolinecolor: "#c9cfd8" };
  const common = {
    width: plot.clientWidth,
    height: 290,
    uirevision: "kept", // drawing again keeps the reader's zoom, and the lines that they have hidden
    margin: { l: 36, r: 8, t: 8, b: 36 },
    font: { family: getComputedStyle(plot).fontFamily, size: 11, color: "#1c2430" },
    colorway: ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5fc0", "#8c8c8c"],
    showlegend: data.some((trace) => trace.name !== undefined),
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { namelength: -1 },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger has to scroll the page
  };
  const axes = { xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis } };
  Plotly.react(plot, data, { ...common, ...layout, ...axes }, { displayModeBar: false });
}

const plots = () => document.querySelectorAll(".plot");
document.body.classList.add("drawn");
plots().forEach(draw);

// The paper's width is not known when printing begins, so these are the column widths that page.css sets for it.
const printedWidth = (plot) => (plot.closest(".wide") ? 686 : plot.closest(".small") ? 218 : 335);
const fit = (widthOf = (plot) => plot.clientWidth) =>
  plots().forEach((plot) => Plotly.relayout(plot, { width: Math.max(10, widthOf(plot)) })); // Plotly throws at 0
let fitted = innerWidth;
addEventListener("beforeprint", () => fit(printedWidth));
addEventListener("afterprint", () => requestAnimationFrame(() => fit()));
addEventListener("resize", () => {
  if (fitted === innerWidth || matchMedia("print").matches) return;
  fitted = innerWidth;
  fit();
});
