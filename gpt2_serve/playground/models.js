// The served models, and which are chosen. The choices are kept in the address, and nowhere else.

import { element } from "./dom.js";

const STATES = { loading: " (loading)", not_loaded: " (not loaded)", failed: " (failed to load)" };
const FEW = 20; // with more models, a search box narrows both pickers

/** Dispatches "change" when the user picks another model, and "compare" when another to compare it with. */
export class Models extends EventTarget {
  #api;
  #picker;
  #rivalPicker;
  #search;
  #description;
  #notice;
  #health = null;
  #listed = []; // the cards of the models that generate, and of their aliases. The default model's is first
  #asked = 0;
  #answered = 0;

  constructor(api, picker, rivalPicker, search, description, notice) {
    super();
    this.#api = api;
    this.#picker = picker;
    this.#rivalPicker = rivalPicker;
    this.#search = search;
    this.#description = description;
    this.#notice = notice;

    picker.addEventListener("change", () => this.#pick(picker.value));
    rivalPicker.addEventListener("change", () => this.#choose(picker.value, rivalPicker.value, "compare"));
    search.addEventListener("input", () => this.#show());
    search.addEventListener("keydown", ({ key }) => {
      const text = search.value.trim();
      const card = key === "Enter" && text && (this.#cardOf(text) ?? this.#found[0]);
      if (card) this.#pick(card.id);
    });
    for (const control of [picker, rivalPicker, search]) control.addEventListener("focus", () => this.glance());
  }

  /** As `{name, context, cold}`. A server's only model has no `name`, so that requests leave it out. */
  get chosen() {
    return this.#model(this.#chosenCard);
  }

  /** The model to compare it with, or null. */
  get rival() {
    const card = this.#cardOf(wanted("compare"));
    return card && card !== this.#chosenCard ? this.#model(card) : null;
  }

  /** If the server is down or wants a key, this shows what it can. The first request will say why. */
  async start() {
    [this.#health] = await Promise.all([this.#api.peek("health"), this.glance()]);
    this.#show();
  }

  /** Call before a request, since models come and go from memory. */
  refresh(signal) {
    return this.#update(this.#api.json("v1/models", undefined, signal));
  }

  /** Like `refresh`, but it neither fails nor asks for a key. */
  glance() {
    return this.#update(this.#api.peek("v1/models"));
  }

  get #cards() {
    return this.#listed.filter((card) => !card.alias_of);
  }

  /** Those whose names have every word in the search box. */
  get #found() {
    const words = this.#search.parentElement.hidden ? [] : this.#search.value.toLowerCase().split(/\s+/);
    return this.#cards.filter(({ id }) => words.every((word) => id.toLowerCase().includes(word)));
  }

  get #chosenCard() {
    return this.#cardOf(wanted("model")) ?? this.#cards[0];
  }

  /** As in the API, an alias or a name's last part will do. */
  #cardOf(name) {
    const named = (id) => this.#listed.find((card) => card.id === id);
    const card = named(name) ?? this.#listed.find(({ id }) => id.split("/").at(-1) === name);
    return card?.alias_of ? named(card.alias_of) : card;
  }

  #model({ id, max_model_len, status }) {
    return { name: this.#cards.length > 1 ? id : undefined, context: max_model_len, cold: status in STATES };
  }

  async #update(reply) {
    const turn = ++this.#asked;
    const list = await reply;
    if (!list || turn < this.#answered) return;
    this.#answered = turn;
    this.#listed = list.data.filter((card) => card.type === "generation");
    this.#show();
  }

  /** Picking the model that it was compared with swaps the two. */
  #pick(name) {
    const rival = name === this.rival?.name ? this.chosen : this.rival;
    this.#search.value = "";
    this.#choose(name, rival?.name, "change");
  }

  #choose(model, compare, event) {
    const address = new URL(location);
    for (const [key, name] of Object.entries({ model, compare })) {
      if (name) address.searchParams.set(key, name);
      else address.searchParams.delete(key);
    }
    history.replaceState(null, "", address);
    this.#show();
    this.dispatchEvent(new Event(event));
  }

  #showUnserved() {
    if (!this.#listed.length) return;
    const instead = { model: `${this.#chosenCard.id} is chosen instead`, compare: "nothing is compared" };
    const unserved = Object.keys(instead).filter((key) => wanted(key) && !this.#cardOf(wanted(key)));
    const text = unserved.map((key) => `This server has no model “${wanted(key)}”, so ${instead[key]}.`).join(" ");
    if (this.#notice.textContent !== text) this.#notice.textContent = text;
  }

  #show() {
    this.#showUnserved();
    const several = this.#cards.length > 1;
    this.#picker.parentElement.hidden = this.#rivalPicker.parentElement.hidden = !several;
    this.#search.parentElement.hidden = this.#cards.length <= FEW;
    this.#search.placeholder = `Find among ${this.#cards.length.toLocaleString("en")}`;
    if (!several) {
      if (!this.#health) return;
      const { model, device, precision } = this.#health;
      this.#description.replaceChildren(element("b", model), ` on ${device}, ${precision}`);
      return;
    }
    const { id, precision, parent } = this.#chosenCard;
    const found = new Set(this.#found);
    const optionsWith = (chosen) =>
      this.#cards.filter((card) => card.id === chosen || found.has(card)).map((card) => [card.id, labelOf(card)]);
    const rival = this.rival?.name;
    fill(this.#picker, optionsWith(id), id);
    fill(this.#rivalPicker, [["", "No other model"], ...optionsWith(rival).filter(([name]) => name !== id)], rival);
    const about = [parent && `adapter of ${parent}`, this.#health && `on ${this.#health.device}`, precision];
    const matches = found.size < this.#cards.length && `${found.size.toLocaleString("en")} found`;
    this.#description.textContent = matches || about.filter(Boolean).join(", ");
  }
}

/** An adapter loads in a moment, so only a fault is worth a word. */
function labelOf({ id, status, parent }) {
  return id + ((parent && status !== "failed" ? null : STATES[status]) ?? "");
}

/** Returns the name that the address gives as its "model" or to "compare" with, which need not be served. */
function wanted(key) {
  return new URLSearchParams(location.search).get(key);
}

/** Changes only what differs, so that a list that is open stays as the user has it. */
function fill(select, options, chosen = "") {
  select.length = options.length;
  options.forEach(([value, label], i) => {
    const option = select.options[i];
    if (option.getAttribute("value") !== value) option.value = value;
    if (option.textContent !== label) option.textContent = label;
  });
  if (select.value !== chosen) select.value = chosen;
}
