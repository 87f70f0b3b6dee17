// Starts the page.

import { Api } from "./api.js";
import { GenerateTab } from "./generate.js";
import { ApiKey } from "./key.js";
import { Controls, remember } from "./memory.js";
import { Models } from "./models.js";
import { ScoreTab } from "./score.js";
import { connectTabs } from "./tabs.js";

const find = (selector) => document.querySelector(selector);

const key = new ApiKey(...["dialog", "#key-button", "#key-status"].map(find));
const api = new Api(new URL("..", import.meta.url), key);
const models = new Models(api, ...["#model", "#rival", "#find", "#description", "#unserved"].map(find));
// This tries the key, and asks again if it is wrong. The first request will report any other failure.
key.addEventListener("enter", () => models.refresh().catch(() => {}));

connectTabs(find("[role=tablist]"));
remember({
  controls: new Controls(find("main")), // which leaves out the key's field
  generate: new GenerateTab(find("#generate"), api, models).panel,
  score: new ScoreTab(find("#score"), api, models).panel,
});
await models.start();
