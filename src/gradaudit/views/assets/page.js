const [search, severity, shown] = ["search", "severity", "shown"].map((id) => document.getElementById(id));
const findings = [...document.querySelectorAll(".finding")].map((node) => [node, node.textContent.toLowerCase()]);

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  let count = 0;
  for (const [node, text] of findings) {
    const wanted = !severity.value || node.classList.contains(severity.value);
    node.hidden = !(wanted && words.every((word) => text.includes(word)));
    count += node.hidden ? 0 : 1;
  }
  shown.textContent = `${count} of ${findings.length}`;
}

if (search) {
  search.addEventListener("input", filter);
  severity.addEventListener("change", filter);
  filter();
}
