// A second click would replace the reply to the first, which is the only one that has the new key's secret.
// It listens on the document, because the feed adds the forms of new keys.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches(".account form[method=post]")) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return event.preventDefault();
  event.submitter.disabled = true;
  addEventListener("pageshow", () => (event.submitter.disabled = false), {once: true});
}, {capture: true});
