// What was typed, kept for this tab across a reload or a new price list.

const FILE = /"data:[^";,]*;name=[^";,]*;base64,[^"]*"/g;
const kept = JSON.parse(sessionStorage.getItem("drafts")) ?? { drafts: [] };
const readers = new Map(kept.drafts.map(([name, draft]) => [name, () => draft]));

export const chosen = { name: kept.name };

/** As { json, asJson }, if the tool has one. */
export const draftOf = (name) => readers.get(name)?.();

export const keepDraft = (name, read) => readers.set(name, read);

addEventListener("pagehide", () => {
  const drafts = [...readers].map(([name, read]) => [name, read()]);
  const store = () => sessionStorage.setItem("drafts", JSON.stringify({ ...chosen, drafts }));
  sessionStorage.removeItem("drafts");
  try {
    store();
  } catch {
    // A browser keeps about 5 MB for a tab.
    for (const [, draft] of drafts) draft.json = draft.json.replace(FILE, "null");
    store();
  }
});
