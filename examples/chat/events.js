// What the page reads in ADK's events.

export const CONFIRMATION = "adk_request_confirmation";

const partsOf = (event) => event.content?.parts ?? [];

export const textOf = (event) =>
  partsOf(event).map((part) => (part.thought ? "" : (part.text ?? ""))).join("");

export const callsIn = (event) => partsOf(event).flatMap((part) => part.functionCall ?? []);

export const answersIn = (event) =>
  event.author === "user" ? partsOf(event).flatMap((part) => part.functionResponse ?? []) : [];

export function callText({ name, args }) {
  return `${name}(${Object.values(args ?? {}).map((each) => JSON.stringify(each)).join(", ")})`;
}

/** For a call that asks for a confirmation. ADK's own hint is written for programmers. */
export function questionOf({ args }) {
  const hint = args.toolConfirmation?.hint;
  const isForPeople = hint && !hint.includes("FunctionResponse");
  return isForPeople ? hint : `Allow ${callText(args.originalFunctionCall)}?`;
}
