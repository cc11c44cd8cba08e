// Questions before an action, and word of what it has done.

import { button, fill, h, notice, prose, quiet, row } from "./dom.js";

const TOAST_MILLISECONDS = 6000;

export function toast(text) {
  const element = document.getElementById("toasts").appendChild(h("div", { class: "toast" }, text));
  setTimeout(() => element.remove(), TOAST_MILLISECONDS);
}

export function failure({ message, hint }) {
  return notice("bad", h("div", {}, prose(message)), hint && quiet(prose(hint)));
}

export const reason = (required = true) => ["Reason, for the record", h("input", { name: "reason", required })];

/**
 * Stays open until `submit` has taken the values of the fields, and shows why if it throws. What that gives is
 * shown as a toast. Says whether it was confirmed.
 */
export function ask({ title, text, fields = [], confirm, tone = "primary", isForced = false, submit }) {
  const { promise, resolve } = Promise.withResolvers();
  const [outcome, go] = [h("div"), h("button", { class: tone }, confirm)];
  const onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      const done = await submit(Object.fromEntries(new FormData(event.target)));
      if (done) toast(done);
      dialog.close("confirmed");
    } catch (error) {
      fill(outcome, failure(error));
    }
    go.disabled = false;
  };
  const onclose = () => {
    if (isForced && !dialog.returnValue) return dialog.showModal();
    dialog.remove();
    resolve(dialog.returnValue !== "");
  };
  const form = h(
    "form",
    { onsubmit },
    h("h2", {}, title),
    h("p", {}, text),
    fields.map(([label, input]) => h("label", {}, h("span", {}, label), input)),
    outcome,
    row(!isForced && button("Cancel", () => dialog.close()), go),
  );
  const dialog = document.body.appendChild(h("dialog", { onclose }, form));
  dialog.showModal();
  return promise;
}
