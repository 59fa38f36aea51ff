// Shows the API in Swagger UI. On a server with keys, the schema itself needs one.
const form = document.getElementById("sign-in");

async function show(key) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch("openapi.json", { headers });
  const body = await response.json();
  form.hidden = response.ok;
  if (!response.ok) {
    document.getElementById("fault").textContent = key ? body.detail : "";
    return;
  }
  const ui = SwaggerUIBundle({
    dom_id: "#api",
    spec: { ...body, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
    validatorUrl: null,
    onComplete: () => key && ui.preauthorizeApiKey("key", key),
  });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  show(document.getElementById("key").value.trim());
});
show("");
