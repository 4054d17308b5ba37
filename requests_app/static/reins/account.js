// A second click would replace the reply to the first, which is the only one that has the new key's secret.
for (const form of document.querySelectorAll(".account form[method=post]")) {
  const button = form.querySelector("button");
  form.addEventListener("submit", (event) => {
    if (form.dataset.confirm && !confirm(form.dataset.confirm)) event.preventDefault();
    else button.disabled = true;
  });
  addEventListener("pageshow", () => (button.disabled = false));
}
