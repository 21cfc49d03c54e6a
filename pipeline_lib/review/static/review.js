// The review page. The server holds the clips and edits.csv, and this shows one page of them.
// Users' text is only ever set as textContent or value.

const TOKEN = new URLSearchParams(location.search).get("token");
const PREVIEWS_AT_ONCE = 3; // A browser has six connections to a host, and an edit must not wait for one.
const CROP_STEP = 0.02; // of the frame
const ZOOM_STEP = 1.05;
const SMALLEST_CROP = 32;
const STAGE_ASPECT = 16 / 10;
const CAPTION_ORIGINS = {
  "": "file's",
  shared: "shared",
  edits: "edited",
  model: "model's",
  pending: "",
};
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");

let cards = [];
let page = { page: 0, pages: 1, found: 0 };

// ---- Talking to the server

async function fetchOrExplain(path, options = {}) {
  let response;
  try {
    response = await fetch(path, { ...options, headers: { "X-Token": TOKEN } });
  } catch {
    throw new Error("Not saved: the server has stopped. Run `reelmill review` again.");
  }
  if (!response.ok) {
    const content = await response.json().catch(() => ({}));
    throw new Error(content.error ?? `Not saved: the server answered ${response.status}. Run \`reelmill review\` again.`);
  }
  return response;
}

async function post(path, content = {}) {
  return (await fetchOrExplain(path, { method: "POST", body: JSON.stringify(content) })).json();
}

// Actions run one after another, so that each sees the result of the last.
let lastAction = Promise.resolve();

function queue(action) {
  lastAction = lastAction.then(action).catch((error) => say(error.message, true));
}

function say(text, isError = false) {
  byId("message").textContent = text;
  byId("message").classList.toggle("error", isError);
}

function selection() {
  return { show: byId("show").value, search: byId("search").value };
}

// ---- Previews, which are fetched and played only while they are in sight

const waitingForPreview = new Set();
let previewsUnderWay = 0;

const inSight = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) {
      cards.find((card) => card.element === entry.target)?.setVisible(entry.isIntersecting);
    }
    fetchPreviews();
  },
  { rootMargin: "300px" },
);

function fetchPreviews() {
  for (const card of waitingForPreview) {
    if (previewsUnderWay === PREVIEWS_AT_ONCE) return;
    waitingForPreview.delete(card);
    previewsUnderWay += 1;
    card.loadPreview().finally(() => {
      previewsUnderWay -= 1;
      fetchPreviews();
    });
  }
}

function mediaOf(content) {
  const media = document.createElement(content.type.startsWith("image/") ? "img" : "video");
  return Object.assign(media, { muted: true, loop: true, playsInline: true, src: URL.createObjectURL(content) });
}

function figureOf(media, input) {
  const figure = Object.assign(document.createElement("figure"), { title: input.path });
  figure.append(media, Object.assign(document.createElement("figcaption"), { textContent: input.noun }));
  return figure;
}

// ---- One clip

class Card {
  constructor(clip) {
    this.element = byId("card").content.firstElementChild.cloneNode(true);
    this.clip = clip;
    this.media = null;
    this.hasAskedForPreview = clip.is_rejected;
    this.isCropping = false;
    this.hasUnsavedCaption = false;
    this.part("problem").textContent = clip.is_rejected ? "No picture" : "…";
    this.listen();
    this.show(clip);
    inSight.observe(this.element);
  }

  part(name) {
    return this.element.querySelector(`.${name}`);
  }

  get caption() {
    return this.clip.captions.join("\n");
  }

  show(clip) {
    const caption = this.part("caption");
    this.clip = clip;
    this.element.classList.toggle("dropped", clip.reason !== "");
    this.element.classList.toggle("validation", clip.split === "holdout");
    this.element.setAttribute("aria-label", clip.path);
    this.part("path").textContent = clip.path;
    this.part("path").title = `${clip.source}/${clip.path}`;
    this.part("times").hidden = clip.is_image || clip.is_rejected;
    this.part("actions").hidden = caption.hidden = clip.is_rejected;
    this.showTimes();
    this.part("length").textContent = `${(clip.end - clip.start).toFixed(2)} s, ${count(clip.frames)} frames`;
    const original = clip.duplicate_of && clip.reason.startsWith("duplicate") ? ` of ${clip.duplicate_of}` : "";
    this.part("reason").textContent = clip.reason && `Not used: ${clip.reason}${original}`;
    this.part("bucket").textContent = clip.is_rejected ? "" : describeBucket(clip);
    this.part("scores").textContent = describeScores(clip);
    if (!this.hasUnsavedCaption && caption.value !== this.caption) caption.value = this.caption;
    caption.placeholder = clip.caption_from === "pending" ? "`dvc repro caption` will write one, unless you do" : "No caption";
    const several = clip.captions.length > 1 ? `${clip.captions.length} captions, ` : "";
    this.part("origin").textContent = clip.captions.length ? several + CAPTION_ORIGINS[clip.caption_from] : "";
    this.part("keep").textContent = clip.is_kept ? "Drop" : "Keep";
    this.part("keep").title = clip.is_kept ? "Drop it (d)" : "Keep it (k)";
    this.part("split").textContent = clip.split === "holdout" ? "Validation" : "Training";
    this.part("reset").disabled = !clip.is_edited;
    this.layOut(clip.view);
  }

  showTimes() {
    if (this.part("times").contains(document.activeElement)) return; // They are being typed.
    this.part("start").value = Number(this.clip.start.toFixed(3));
    this.part("end").value = Number(this.clip.end.toFixed(3));
  }

  // The window has the crop's shape, and the uncropped preview lies behind it. Lengths are in stage heights.
  layOut(view) {
    if (this.clip.is_rejected) return;
    const [height, width] = this.clip.frame_size;
    const fitted = this.isCropping ? { top: 0, left: 0, height, width } : view;
    this.scale = Math.min(1 / fitted.height, STAGE_ASPECT / fitted.width);
    place(this.part("window"), {
      top: 0.5 + (view.top - fitted.top - fitted.height / 2) * this.scale,
      left: 0.5 + ((view.left - fitted.left - fitted.width / 2) * this.scale) / STAGE_ASPECT,
      height: view.height * this.scale,
      width: (view.width * this.scale) / STAGE_ASPECT,
    });
    if (this.media) {
      place(this.media, {
        top: -view.top / view.height,
        left: -view.left / view.width,
        height: height / view.height,
        width: width / view.width,
      });
    }
  }

  setVisible(isVisible) {
    this.isVisible = isVisible;
    if (isVisible && !this.hasAskedForPreview) waitingForPreview.add(this);
    if (!isVisible) waitingForPreview.delete(this);
    for (const video of this.element.querySelectorAll("video")) {
      if (isVisible) video.play().catch(() => {}); // A pause may overtake it.
      else video.pause();
    }
  }

  async loadPreview() {
    const id = this.clip.id;
    this.hasAskedForPreview = true;
    try {
      const path = `/preview/${encodeURIComponent(id)}`;
      const contents = [];
      for (const url of [path, ...this.clip.extra_inputs.map((_, number) => `${path}/${number}`)]) {
        contents.push(await (await fetchOrExplain(url)).blob());
      }
      if (!this.element.isConnected || id !== this.clip.id) return;
      const [own, ...inputs] = contents.map(mediaOf); // All at once, so that they play in step.
      this.media = own;
      this.part("window").append(own);
      this.part("inputs").replaceChildren(...inputs.map((media, number) => figureOf(media, this.clip.extra_inputs[number])));
      this.part("problem").textContent = "";
      this.layOut(this.clip.view);
      this.setVisible(this.isVisible);
    } catch (error) {
      if (id === this.clip.id) this.part("problem").textContent = error.message;
    }
  }

  dropPreview() {
    for (const media of this.element.querySelectorAll("video, img")) URL.revokeObjectURL(media.src);
    this.media?.remove();
    this.part("inputs").replaceChildren();
    this.media = null;
    this.hasAskedForPreview = false;
  }

  remove() {
    inSight.unobserve(this.element);
    waitingForPreview.delete(this);
    this.dropPreview();
    this.element.remove();
  }

  // `wish` is called when its turn comes, and gives the change, or nothing if there is none.
  change(wish) {
    queue(async () => {
      const change = this.clip.is_rejected ? null : wish(this.clip);
      if (!change) return;
      const before = this.clip;
      const answer = await post("/change", { id: before.id, ...change }).finally(() => this.showTimes());
      if (change.caption === this.part("caption").value) this.hasUnsavedCaption = false;
      showState(answer);
      const now = new Map(answer.clips.map((clip) => [clip.id, clip]));
      const own = cards.filter((card) => card.clip.path === before.path && card.clip.source === before.source);
      if (own.every((card) => now.has(card.clip.id))) {
        own.forEach((card) => card.show(now.get(card.clip.id)));
      } else {
        // The card becomes the clip with the new times, so that what is typed or queued on it is not lost.
        const [start, end] = change.times ?? [before.start, before.end];
        const distance = (clip) => Math.abs(clip.start - start) + Math.abs(clip.end - end);
        const successor = answer.clips.reduce((best, clip) => (distance(clip) < distance(best) ? clip : best));
        if (successor.id !== before.id) this.dropPreview();
        this.show(successor);
        await load(page.page);
      }
      say(answer.message);
    });
  }

  // Move the crop's middle by these pixels, and scale it, within the frame.
  movedView(view, across, down, zoom = 1) {
    const [frameHeight, frameWidth] = this.clip.frame_size;
    const least = Math.min(1, SMALLEST_CROP / Math.min(view.height, view.width));
    const scale = Math.min(Math.max(zoom, least), frameHeight / view.height, frameWidth / view.width);
    const height = Math.round(view.height * scale);
    const width = Math.round(view.width * scale);
    const within = (value, most) => Math.max(0, Math.min(most, Math.round(value)));
    const top = within(view.top + down + (view.height - height) / 2, frameHeight - height);
    const left = within(view.left + across + (view.width - width) / 2, frameWidth - width);
    return { top, left, height, width };
  }

  cropTo(viewOf) {
    this.change((clip) => {
      const view = viewOf(clip);
      if (Object.keys(view).every((side) => view[side] === clip.view[side])) {
        say("The crop is at the frame's edge. + zooms in.");
        return null;
      }
      const [height, width] = clip.frame_size;
      return { crop: [view.top, height - view.top - view.height, view.left, width - view.left - view.width] };
    });
  }

  nudgeCrop(across, down, zoom = 1) {
    const [height, width] = this.clip.frame_size;
    const step = Math.ceil(CROP_STEP * Math.max(height, width));
    this.cropTo((clip) => this.movedView(clip.view, across * step, down * step, zoom));
  }

  toggleCropping() {
    this.isCropping = this.element.classList.toggle("cropping");
    this.layOut(this.clip.view);
  }

  toggleSplit() {
    this.change((clip) => ({ split: clip.split === "holdout" ? "train" : "validation" }));
  }

  drag(start) {
    const frame = this.part("window");
    // With the whole frame in view, the crop follows the pointer. Otherwise the picture does.
    const pixels = (this.isCropping ? 1 : -1) / (this.scale * this.part("stage").clientHeight);
    const viewAt = (event) =>
      this.movedView(this.clip.view, (event.clientX - start.clientX) * pixels, (event.clientY - start.clientY) * pixels);
    frame.setPointerCapture(start.pointerId);
    frame.onpointermove = (event) => this.layOut(viewAt(event));
    frame.onpointerup = frame.onpointercancel = (event) => {
      frame.onpointermove = frame.onpointerup = frame.onpointercancel = null;
      const view = viewAt(event);
      const isDrag = event.type === "pointerup" && Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 3;
      if (isDrag) this.cropTo(() => view);
      else this.layOut(this.clip.view);
    };
  }

  listen() {
    this.part("keep").onclick = () => this.change((clip) => ({ keep: !clip.is_kept }));
    this.part("split").onclick = () => this.toggleSplit();
    this.part("crop").onclick = () => this.toggleCropping();
    this.part("reset").onclick = () => this.change(() => ({ reset: true }));
    this.part("window").onpointerdown = (event) => event.button === 0 && this.drag(event);

    const caption = this.part("caption");
    caption.oninput = () => (this.hasUnsavedCaption = true);
    caption.onblur = () => {
      const text = caption.value;
      if (this.hasUnsavedCaption) this.change(() => ({ caption: text }));
    };
    const [start, end] = [this.part("start"), this.part("end")];
    this.part("times").addEventListener("focusout", (event) => {
      const times = [start.valueAsNumber, end.valueAsNumber];
      if ([start, end].includes(event.relatedTarget)) return;
      if (times.some(Number.isNaN)) return this.showTimes();
      const isSame = (clip) => Math.abs(clip.start - times[0]) < 6e-4 && Math.abs(clip.end - times[1]) < 6e-4;
      this.change((clip) => (isSame(clip) ? null : { times }));
    });
    for (const field of [caption, start, end]) {
      field.onkeydown = (event) => {
        if (event.isComposing || !(event.key === "Escape" || (event.key === "Enter" && !event.shiftKey))) return;
        if (event.key === "Escape") {
          this.hasUnsavedCaption = false;
          caption.value = this.caption;
          [start.value, end.value] = [this.clip.start, this.clip.end].map((time) => Number(time.toFixed(3)));
        }
        event.preventDefault();
        event.stopPropagation();
        this.element.focus(); // Leaving a field saves it.
      };
    }
  }
}

function place(element, shares) {
  for (const [side, share] of Object.entries(shares)) element.style[side] = `${100 * share}%`;
}

function describeBucket(clip) {
  const [height, width] = clip.frame_size;
  const isCropped = clip.view.height !== height || clip.view.width !== width;
  const parts = [`${width}×${height}${isCropped ? `, cropped to ${clip.view.width}×${clip.view.height}` : ""}`];
  if (clip.bucket) {
    const [frames, bucketHeight, bucketWidth] = clip.bucket;
    parts.push(`bucket ${bucketWidth}×${bucketHeight}, ${frames === 1 ? "one image" : `${frames} frames`}`);
  }
  return parts.join(" · ");
}

function describeScores(clip) {
  const known = ["motion", "sharpness", "highlights", "shadows"].filter((name) => clip[name] !== null);
  const parts = known.map((name) => `${name} ${Number(clip[name].toPrecision(2))}`);
  if (clip.loss) parts.unshift(`loss ${clip.loss.loss.toPrecision(3)} (${clip.loss.ratio.toFixed(2)}× the usual)`);
  return parts.join(" · ");
}

// ---- The list

function showState(state) {
  const { training, validation, dropped } = state.counts;
  byId("counts").textContent = `${count(training)} training · ${count(validation)} validation · ${count(dropped)} dropped`;
  byId("undo").disabled = !state.can_undo;
  byId("redo").disabled = !state.can_redo;
  const unmatched = byId("unmatched");
  unmatched.hidden = !state.unmatched_count;
  unmatched.querySelector("summary").textContent = `Rows of edits.csv that match nothing: ${count(state.unmatched_count)}`;
  const items = state.unmatched.map((text) => Object.assign(document.createElement("li"), { textContent: text }));
  unmatched.querySelector("ul").replaceChildren(...items);
}

function focusedCard() {
  return cards.find((card) => card.element.contains(document.activeElement));
}

// A clip that stays on the page keeps its card, and so its preview. `focus` is a place on the page.
async function load(number, focus) {
  const order = { sort: byId("sort").value, descending: byId("descending").checked };
  const answer = await (await fetchOrExplain(`/clips?${new URLSearchParams({ ...selection(), ...order, page: number })}`)).json();
  const focused = focusedCard();
  const focusedPlace = cards.indexOf(focused);
  const old = new Map(cards.map((card) => [card.clip.id, card]));
  const ids = new Set(answer.clips.map((clip) => clip.id));
  cards.filter((card) => !ids.has(card.clip.id) || old.get(card.clip.id) !== card).forEach((card) => card.remove());
  cards = answer.clips.map((clip, place) => {
    const card = old.get(clip.id) ?? new Card(clip);
    card.show(clip);
    const there = byId("clips").children[place];
    if (there !== card.element) byId("clips").insertBefore(card.element, there ?? null);
    card.setVisible(card.isVisible);
    return card;
  });
  fetchPreviews();
  if (answer.page !== page.page) scrollTo(0, 0);
  page = answer;
  showState(answer);
  byId("position").textContent = `${count(page.found)} listed · page ${count(page.page + 1)} of ${count(page.pages)}`;
  byId("previous").disabled = page.page === 0;
  byId("next").disabled = page.page + 1 === page.pages;
  byId("empty").hidden = page.found > 0;
  const wanted = focus === undefined ? undefined : cards.at(focus);
  if (wanted) wanted.element.focus();
  else if (focused && !focusedCard()) (cards.includes(focused) ? focused : cards[focusedPlace])?.element.focus();
}

function turnPage(by, focus = 0) {
  queue(() => page.page + by >= 0 && page.page + by < page.pages && load(page.page + by, focus));
}

function travel(direction) {
  queue(async () => {
    if (byId(direction).disabled) return say(`There is nothing to ${direction}`);
    await post(`/${direction}`);
    await load(page.page);
    say(direction === "undo" ? "Undone" : "Redone");
  });
}

function moveFocus(card, across, down) {
  const columns = getComputedStyle(byId("clips")).gridTemplateColumns.split(" ").length;
  const place = card ? cards.indexOf(card) + across + down * columns : 0;
  if (cards[place]) {
    cards[place].element.focus({ preventScroll: true });
    cards[place].element.scrollIntoView({ block: "nearest" });
  } else if (across) {
    turnPage(across, across > 0 ? 0 : -1);
  }
}

function openReplace() {
  byId("replace-scope").textContent = `In the ${count(page.found)} clips that are listed, on every page. Letter case counts.`;
  byId("replace").showModal();
}

// ---- Keys and controls

const PAGE_KEYS = {
  u: () => travel("undo"),
  U: () => travel("redo"),
  "/": () => byId("search").select(),
  h: openReplace,
  "?": () => byId("help").showModal(),
  "[": () => turnPage(-1),
  "]": () => turnPage(1),
};
const CLIP_KEYS = {
  d: (card) => card.change(() => ({ keep: false })),
  k: (card) => card.change(() => ({ keep: true })),
  v: (card) => card.toggleSplit(),
  e: (card) => card.part("caption").focus(),
  t: (card) => card.part("start").select(),
  c: (card) => card.toggleCropping(),
  r: (card) => card.change(() => ({ reset: true })),
  "+": (card) => card.nudgeCrop(0, 0, 1 / ZOOM_STEP),
  "=": (card) => card.nudgeCrop(0, 0, 1 / ZOOM_STEP),
  "-": (card) => card.nudgeCrop(0, 0, ZOOM_STEP),
};

document.addEventListener("keydown", (event) => {
  if (event.target.closest("input:not([type=checkbox]), textarea, select, dialog[open]")) return;
  const card = focusedCard();
  const key = event.key === "Enter" && event.target === card?.element ? "e" : event.key;
  if ((event.ctrlKey || event.metaKey) && key.toLowerCase() === "z") travel(event.shiftKey ? "redo" : "undo");
  else if (event.ctrlKey || event.metaKey || event.altKey) return;
  else if (key in ARROWS && event.shiftKey) card?.nudgeCrop(...ARROWS[key]);
  else if (key in ARROWS) moveFocus(card, ...ARROWS[key]);
  else if (key in PAGE_KEYS) PAGE_KEYS[key]();
  else if (key in CLIP_KEYS && card) CLIP_KEYS[key](card);
  else return;
  event.preventDefault();
});

let searchTimer;
byId("search").oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => queue(() => load(0)), 200);
};
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") queue(() => load(0, 0));
};
for (const id of ["show", "sort", "descending"]) byId(id).onchange = () => queue(() => load(0));
byId("previous").onclick = () => turnPage(-1);
byId("next").onclick = () => turnPage(1);
byId("undo").onclick = () => travel("undo");
byId("redo").onclick = () => travel("redo");
byId("open-help").onclick = () => byId("help").showModal();
byId("open-replace").onclick = openReplace;
for (const button of document.querySelectorAll("dialog .close")) button.onclick = () => button.closest("dialog").close();
byId("replace").onsubmit = (event) => {
  event.preventDefault();
  byId("replace").close();
  const wish = { ...selection(), find: byId("find").value, replacement: byId("replacement").value };
  queue(async () => {
    say("Replacing…");
    const answer = await post("/replace", wish);
    await load(page.page);
    say(answer.message);
  });
};
// edits.csv may have been changed in a spreadsheet meanwhile.
addEventListener("focus", () => queue(() => load(page.page)));
addEventListener("beforeunload", (event) => {
  if (cards.some((card) => card.hasUnsavedCaption)) event.preventDefault();
});

queue(() => load(0, 0));
