// A preview is of the boxes as they were sent. It gives way, with its button, while they hold anything else.

const form = document.querySelector("#selector");
const preview = document.querySelector(".question");

function compare() {
  const isOutdated = [...form.querySelectorAll("input")].some((box) => box.value !== sent.get(box));
  preview.hidden = isOutdated;
  document.querySelector("#outdated").hidden = !isOutdated;
}

const sent = new Map([...form.querySelectorAll("input")].map((box) => [box, box.defaultValue.replace(/[\r\n]/g, "")]));
if (preview.querySelector("form")) {
  form.addEventListener("input", compare);
  addEventListener("pageshow", compare);
}
