const DOUBLE_CLICK_MS = 500;
const BUTTONS = [
  { action: "pass", text: "Pass (P)", key: "p" },
  { action: "fail", text: "Fail (F)", key: "f" },
  { action: "back", text: "← Back", key: "arrowleft" },
  { action: "next", text: "Next →", key: "arrowright" },
];

function render({ model, el }) {
  el.classList.add("agentlab-labelling");
  el.tabIndex = 0;
  el.dataset.lmSuppressShortcuts = "true";
  const question = el.appendChild(document.createElement("p"));
  const toolbar = el.appendChild(document.createElement("div"));
  const content = el.appendChild(document.createElement("div"));
  question.className = "question mathjax_ignore tex2jax_ignore";
  let isLocked = false;
  let timer;

  const isEnabled = (action) => !isLocked && model.get("state").actions.includes(action);
  const sendAction = (action) => {
    if (isEnabled(action)) model.send({ action, version: model.get("state").version });
  };
  const setLocked = (value) => {
    isLocked = value;
    // Unlike `disabled`, this attribute preserves the keyboard focus.
    for (const button of toolbar.children)
      button.setAttribute("aria-disabled", !isEnabled(button.name));
  };
  const drawState = () => {
    question.textContent = model.get("state").question;
    content.innerHTML = model.get("state").html;
    // The second click of a double click must not label the next trial.
    setLocked(true);
    clearTimeout(timer);
    timer = setTimeout(setLocked, DOUBLE_CLICK_MS, false);
  };

  for (const { action, text } of BUTTONS) {
    const button = toolbar.appendChild(document.createElement("button"));
    button.name = action;
    button.textContent = text;
    button.className = "jupyter-button";
    button.addEventListener("click", () => sendAction(action));
  }
  el.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const button = BUTTONS.find(({ key }) => key === event.key.toLowerCase());
    if (button || (event.repeat && event.key === "Enter")) event.preventDefault();
    if (button && !event.repeat) sendAction(button.action);
  });
  model.on("change:state", drawState);
  drawState();
}

export default { render };
