/** A phone shows no headings over Django's lists, so each cell gets its column's name. */
export function labelCells() {
  const headings = [...document.querySelectorAll("#result_list thead th")];
  for (const cell of document.querySelectorAll("#result_list tbody td")) {
    const name = headings[cell.cellIndex]?.querySelector(".text")?.textContent.trim();
    if (name) cell.dataset.label = name;
  }
}
