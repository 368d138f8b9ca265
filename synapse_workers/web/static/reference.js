// Starts Swagger UI for the API reference page, with the token that was entered in the console in this tab.

import { getJson, tokenStore } from "./api.js";

// The server URL is relative to this page, so requests also work under a reverse proxy's path prefix.
const servers = [{ url: new URL(".", location).href.slice(0, -1) }];

const viewer = SwaggerUIBundle({
  dom_id: "#viewer",
  spec: { ...(await getJson("openapi.json")), servers },
  validatorUrl: null,
  deepLinking: true,
  onComplete: () => tokenStore.get() && viewer.preauthorizeApiKey("token", tokenStore.get()),
  requestInterceptor(request) {
    // Do not follow event streams: Swagger UI displays a response only after it has ended, and a browser allows only
    // six open connections to a server.
    const url = new URL(request.url);
    if (url.pathname.endsWith("/events")) url.searchParams.set("follow", "false");
    return Object.assign(request, { url: url.href });
  },
});
