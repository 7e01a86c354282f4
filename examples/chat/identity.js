// Which app the page talks to, and as whom.

const query = new URLSearchParams(location.search);

export const app = query.get("app") ?? "cafe";
// A token never goes in the address. Your own page would get it from your login's SDK.
export const token = sessionStorage.getItem("token");
export const user = query.get("user") ?? userOf(token) ?? "guest";

function userOf(jwt) {
  try {
    const bytes = atob(jwt.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(bytes, (c) => c.charCodeAt(0)))).sub;
  } catch {
    return null; // there is none, or it is not a JWT
  }
}

/** Keeps it for this tab. */
export function logIn(newToken) {
  sessionStorage.setItem("token", newToken);
  location.reload();
}
