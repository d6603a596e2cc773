"""A widget that lists trials and reports which one was clicked."""

from typing import Any

import anywidget
import traitlets

_SCRIPT = """
function render({ model, el }) {
  const mark = () => {
    for (const row of el.querySelectorAll("[data-trial]"))
      row.classList.toggle("chosen", Number(row.dataset.trial) === model.get("chosen"));
  };
  const draw = () => { el.innerHTML = model.get("html"); el.scrollTop = 0; mark(); };
  el.addEventListener("click", (event) => {
    const row = event.target.closest("[data-trial]");
    if (row) { model.set("chosen", Number(row.dataset.trial)); model.save_changes(); }
  });
  model.on("change:html", draw);
  model.on("change:chosen", mark);
  draw();
}
export default { render };
"""


class TrialPicker(anywidget.AnyWidget):
    """Shows `html`. A click inside an element with `data-trial="n"` sets `chosen` to n."""

    _esm = _SCRIPT
    html: Any = traitlets.Unicode().tag(sync=True)
    chosen: Any = traitlets.Int(-1).tag(sync=True)
