// The server writes for programs, and names its options. These are the same words for a person.

const FIELDS = {
  site: "Site for the job",
  kind: "The data holds",
  layout: "Folder levels",
  columns: "Table columns",
  encoding: "Table encoding",
  slide_mpp: "Slides' µm per pixel",
  model_mpp: "Model's µm per pixel",
};
const PHRASES = [
  [/The body is not an archive or a slide\..*/, notASlide],
  [/This server has no --job-roots.*/, () => "This server reads no folders. Upload the slides."],
  [/this server's --job-roots/, () => "the folders that this server may read"],
  [/To keep uploads for review.*/, () => "The server's administrator can have uploads kept."],
  [/Score a slide or a region with `pcir slide`.*/, () => "Send a slide or a region under Jobs."],
  [/Run `pcir calibrate` on/, () => "The server's administrator can calibrate it on"],
  [/`pcir calibrate` adds a site/, () => "Have it calibrated there first"],
  [/ is refused unless forced\./, () => " should not be put in service as it is."],
  [/ All replicas need the same --job-folder\./, () => " Tell the server's administrator."],
  [/(score it|Score it) with `pcir slide`( or a job of slides)?/, () => "send it under Jobs"],
  [/`pcir slide`/, () => "a job, under Jobs"],
  [/the option (\w+)/g, (all, name) => (Object.hasOwn(FIELDS, name) ? `“${FIELDS[name]}”` : all)],
];

export const plain = (message) =>
  PHRASES.reduce((text, [pattern, words]) => text?.replace(pattern, words), message);

function notASlide() {
  return `It is no slide or archive. For a region in PNG or JPEG, fill in “${FIELDS.slide_mpp}”.`;
}
