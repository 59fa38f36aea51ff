// CSV as the server writes it, where an apostrophe keeps a spreadsheet from running a cell.

const CELL = /(?:"([^"]*(?:""[^"]*)*)"|([^",\r\n]*))(,|\r?\n)/gy;
const FORMULA = /^(['\t\r\n]|\s*[=+\-@＝＋－＠])/;

/** Yields each row as an object, by the header's names. */
export function* readCsv(text) {
  let [header, cells] = [null, []];
  for (const [, quoted, plain, end] of text.matchAll(CELL)) {
    const cell = plain ?? quoted.replaceAll('""', '"');
    cells.push(cell.startsWith("'") ? cell.slice(1) : cell);
    if (end === ",") continue;
    if (header) yield Object.fromEntries(header.map((name, index) => [name, cells[index]]));
    header ??= cells;
    cells = [];
  }
}

/** Makes a file of these columns of some objects. */
export function writeCsv(columns, records) {
  const rows = [columns, ...records.map((record) => columns.map((name) => record[name]))];
  return new Blob(
    rows.map((row) => `${row.map(written).join(",")}\r\n`),
    { type: "text/csv" },
  );
}

function written(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${FORMULA.test(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}
