const $ = (id) => document.getElementById(id);

let messages = []; // the finished turns, as the API takes them
let attachments = []; // {name, kind, url, pages, refused} of each file in the composer; it has no url while it is being read
let sendWhenRead = false; // whether the user has sent a message whose files are still being read
let unanswered = null; // the form of the tool calls that still need results
let running = null; // the AbortController of the open request
const fileOfPart = new WeakMap(); // so that an error about a message's part can name the file

/** Strings among `children` become text nodes, so nothing is ever parsed as HTML. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showError(message) {
  $("error").textContent = message;
}

// Scrolling

let following = true; // until the user scrolls away from the end of the chat
let lastTop = 0;

function scrollToEnd() {
  following = true;
  $("chat").scrollTop = $("chat").scrollHeight;
  lastTop = $("chat").scrollTop;
}

/** The end also leaves the view when a reply or the composer grows, so only a move upwards stops the following. */
function noteScroll() {
  const { scrollHeight, scrollTop, clientHeight } = $("chat");
  if (scrollHeight - scrollTop - clientHeight < 40) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
}

const resizes = new ResizeObserver(() => following && scrollToEnd());

// The server

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  const draft = $("prompt").value;
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw new Error(`The request did not reach the server: ${error.message}`);
  });
  const sameKey = key === $("key").value.trim();
  if (key && sameKey && response.ok) $("key-status").textContent = "Accepted";
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-field").hidden = false;
    if (sameKey) $("key-status").textContent = "";
    // Taking the focus from someone who is typing would put the rest of the message in the key.
    if (sameKey && draft === $("prompt").value) $("key").focus();
    throw new Error(key ? "The server refused this API key." : "This server needs an API key.");
  }
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  throw new Error(`Error ${response.status}: ${body?.error?.message ?? response.statusText}`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(`Error ${chunk.error.code}: ${chunk.error.message}`);
      yield chunk;
    }
  }
}

async function showModel() {
  const key = $("key").value;
  showError("");
  try {
    const { data } = await (await request("v1/models")).json();
    $("model").textContent = data[0].id;
  } catch (error) {
    if (key === $("key").value) showError(error.message);
  }
}

function confirmKeyOnEnter(event) {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  $("prompt").focus(); // before the server answers, since the user types on
  showModel();
}

// Settings

const EDITORS = {
  tools: {
    shape: 'Tools must be a list of {"type": "function", "function": {"name": …}}.',
    fits: (tools) => Array.isArray(tools) && tools.length && tools.every((tool) => tool?.function?.name),
  },
  schema: {
    shape: "The schema must be a JSON object.",
    fits: (schema) => schema instanceof Object && !Array.isArray(schema),
  },
};

/** The value in a JSON editor, or null with the problem shown under it. */
function readEditor(id) {
  let value;
  let problem;
  try {
    value = JSON.parse($(id).value);
    problem = EDITORS[id].fits(value) ? "" : EDITORS[id].shape;
  } catch (error) {
    problem = `Not valid JSON: ${error.message}`;
  }
  $(`${id}-problem`).textContent = problem;
  $(id).ariaInvalid = String(Boolean(problem));
  return problem ? null : value;
}

function listToolChoices() {
  const tools = readEditor("tools");
  if (!tools) return;
  const chosen = $("tool-choice").value;
  const option = (label, choice) => new Option(label, JSON.stringify(choice));
  const options = [
    ...["auto", "required", "none"].map((choice) => option(choice, choice)),
    ...tools.map(({ function: { name } }) => option(`call ${name}`, { type: "function", function: { name } })),
  ];
  $("tool-choice").replaceChildren(...options);
  if (options.some(({ value }) => value === chosen)) $("tool-choice").value = chosen;
}

/** The request that continues the chat with `added`, or null once a bad setting has been pointed out. */
function requestBody(added) {
  const mode = $("mode").value;
  const edited = mode === "text" || readEditor(mode);
  const bad = edited ? [$("temperature"), $("limit")].find((field) => !field.validity.valid) : $(mode);
  if (bad) {
    $("settings").open = true;
    bad.focus();
    showError(`${bad.labels[0].firstChild.data.trim()}: ${bad.validationMessage || $(`${mode}-problem`).textContent}`);
    return null;
  }
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const body = { messages: [...system, ...messages, ...added], stream: true, stream_options: { include_usage: true } };
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  if ($("limit").value) body.max_completion_tokens = $("limit").valueAsNumber;
  if ($("special").checked) body.skip_special_tokens = false;
  if (mode === "schema") body.response_format = { type: "json_schema", json_schema: { name: "reply", schema: edited } };
  if (mode === "tools") {
    const choice = JSON.parse($("tool-choice").value);
    body.tools = edited;
    // Forcing a call after every result would never let the model answer.
    body.tool_choice = added[0].role === "tool" && choice !== "none" ? "auto" : choice;
  }
  return body;
}

// Files

const MAX_FILE_MIB = 75; // as base64, this fills the server's limit on a body

// The first that matches a file's media type or name. Many systems give HEIC and Matroska no media type.
const KINDS = [
  { label: "PDF", pattern: /^application\/pdf |\.pdf$/i, paged: true },
  { label: "TIFF", pattern: /^image\/tiff |\.tiff?$/i, paged: true },
  { label: "HEIC", pattern: /^image\/hei[cf]|\.(heic|heif|hif)$/i },
  { label: "Video", pattern: /^video\/|\.(mp4|m4v|mov|webm|mkv|avi|3gp)$/i, part: "video_url" },
  { pattern: /^image\//i, drawn: true },
];

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  showError("");
  for (const file of [...files]) {
    const kind = KINDS.find(({ pattern }) => pattern.test(`${file.type} ${file.name}`));
    if (!kind) cannotAdd(file, "it is not an image, a PDF or a video.");
    else if (!file.size) cannotAdd(file, "it is empty.");
    else if (file.size >= MAX_FILE_MIB * 2 ** 20) cannotAdd(file, `a file must be under ${MAX_FILE_MIB} MiB.`);
    else read(file, kind);
  }
}

function cannotAdd({ name }, cause) {
  sendWhenRead = false;
  showError(`${$("error").textContent}\nCannot add ${name}: ${cause}`.trimStart());
}

/** The file takes its place at once, so that a slow one keeps its order and can be removed. */
async function read(file, kind) {
  const added = { name: file.name, kind, pages: "" };
  setAttachments([...attachments, added]);
  const failure = await dataUrl(file).then((url) => void (added.url = url), (error) => error);
  if (!attachments.includes(added)) return;
  if (failure) cannotAdd(file, failure.message);
  setAttachments(attachments.filter((other) => !failure || other !== added));
  if (sendWhenRead) $("composer").requestSubmit();
}

/** Office programs copy a picture of the text beside it, while file managers copy the names beside the files. */
function holdsText(clipboard) {
  const namesFile = (line) => line.startsWith("file:") || [...clipboard.files].some(({ name }) => line.endsWith(name));
  const lines = clipboard.getData("text/plain").split(/[\r\n]/);
  return lines.some((line) => line.trim() && !namesFile(line));
}

/** A picture, or a named chip for a file that browsers cannot draw. */
function preview({ name, kind, url }, ...details) {
  if (kind.drawn) return element("img", { src: url, alt: name, title: name });
  const title = element("span", { title: name }, name);
  return element("div", { className: "chip" }, element("b", {}, kind.label), title, ...details);
}

function editablePreview(file) {
  if (!file.kind.paged) return preview(file);
  const ariaLabel = `Pages of ${file.name}`;
  const field = element("input", { ariaLabel, placeholder: "All pages", title: "Such as 1-3,7", autocomplete: "off" });
  field.oninput = () => (file.pages = field.value.trim());
  return preview(file, field);
}

const sentPreview = (file) => preview(file, file.pages && element("small", {}, `Pages ${file.pages}`));

function setAttachments(files) {
  attachments = files;
  const thumbnails = files.map((file) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    remove.onclick = () => {
      sendWhenRead = false;
      setAttachments(attachments.filter((other) => other !== file));
      $("prompt").focus();
    };
    const view = element("div", { className: "thumbnail" }, file.url ? (file.view ??= editablePreview(file)) : "Reading…");
    if (file.refused) view.append(element("strong", {}, "Refused"));
    view.append(remove);
    return view;
  });
  $("attachments").replaceChildren(...thumbnails);
}

function filePart(file) {
  const type = file.kind.part ?? "image_url";
  const part = { type, [type]: { url: file.url, pages: file.pages || undefined } };
  fileOfPart.set(part, file);
  return part;
}

/** Marks the file that an error is about, and returns the error with the file's name in place of its field. */
function blameFile(message, body) {
  const fields = /messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/;
  return message.replace(fields, (field, turn, part) => {
    const file = fileOfPart.get(body.messages[turn]?.content?.[part]);
    if (!file) return field;
    file.refused = true;
    return field.endsWith(".pages") ? `${file.name}, pages` : file.name;
  });
}

// Turns

/** One streamed reply, and its place in the chat. */
class Reply {
  text = element("p", { className: $("mode").value === "schema" ? "content code" : "content" });
  thought = element("p");
  fold = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), this.thought);
  form = element("form", { className: "calls" });
  view = element("article", { className: "assistant", ariaLabel: "Model", ariaBusy: "true" }, this.text, this.form);
  content = "";
  calls = [];
  sentAt = performance.now();

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    const { reasoning, content, tool_calls: calls } = choice.delta;
    if (reasoning || content || calls || choice.finish_reason) {
      this.lastAt = performance.now();
      this.firstAt ??= this.lastAt;
    }
    this.finishReason = choice.finish_reason;
    if (reasoning) {
      if (!this.fold.isConnected) this.view.prepend(this.fold);
      this.thought.append(reasoning);
    }
    if (content) {
      // Many models open with a space. The history keeps it, so that the prefix cache still matches.
      this.text.append(this.content.trim() ? content : content.trimStart());
      this.content += content;
    }
    for (const { index, id, function: part } of calls ?? []) {
      if (!this.calls[index]) {
        const args = element("pre");
        const card = element("div", { className: "call" }, element("b", {}, part.name), args);
        this.calls[index] = { id, name: part.name, args, card };
        this.form.append(card);
      }
      this.calls[index].args.append(part.arguments ?? "");
    }
  }

  /** Returns the message for the history, or null if there is nothing that the server would take back. */
  finish() {
    this.view.ariaBusy = "false";
    this.view.append(this.stats());
    const { content } = this;
    const reasoning = this.thought.textContent || undefined;
    if (this.calls.length && ["stop", "tool_calls"].includes(this.finishReason)) {
      const calls = this.calls.map(({ id, name, args }) => {
        return { id, type: "function", function: { name, arguments: args.textContent } };
      });
      return { role: "assistant", content: content || null, reasoning, tool_calls: calls };
    }
    if (!content) this.view.append(element("small", {}, "With no text or finished call, this turn is not kept."));
    return content ? { role: "assistant", content, reasoning } : null;
  }

  stats() {
    const { usage, sentAt, firstAt, lastAt } = this;
    const timed = usage?.completion_tokens > 1 && lastAt > firstAt;
    const figures = {
      "Prompt tokens": usage?.prompt_tokens,
      Image: usage?.prompt_tokens_details?.image_tokens,
      Cached: usage?.prompt_tokens_details?.cached_tokens,
      Output: usage?.completion_tokens,
      ...(this.fold.isConnected && { Reasoning: usage?.completion_tokens_details?.reasoning_tokens }),
      "First token": firstAt && `${Math.round(firstAt - sentAt)} ms`,
      "Tokens/s": timed ? (((usage.completion_tokens - 1) * 1000) / (lastAt - firstAt)).toFixed(1) : null,
      Finish: this.finishReason ?? "stopped by you",
    };
    const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value ?? "–"));
    return element("dl", { className: "stats" }, ...Object.entries(figures).map(figure));
  }
}

function setRunning(controller) {
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("stop").hidden = !running;
  $("send").hidden = $("new-chat").disabled = Boolean(running);
  if (hadFocus) $("prompt").focus();
}

/** Streams the reply to `body`. Returns whether `added` and the reply joined the history. */
async function takeTurn(body, added, question = null) {
  const reply = new Reply();
  const views = question ? [question, reply.view] : [reply.view];
  showError("");
  setRunning(new AbortController());
  $("chat").append(...views);
  for (const view of views) resizes.observe(view);
  scrollToEnd();
  const { signal } = running;
  try {
    const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    if (!signal.aborted) {
      for (const view of views) view.remove();
      noteScroll();
      showError(blameFile(error.message, body));
      return false;
    }
  } finally {
    setRunning(null);
  }
  const message = reply.finish();
  if (!message) return false;
  messages.push(...added, message);
  unanswered = null;
  if (message.tool_calls) askForResults(reply);
  return true;
}

function askForResults({ calls, form }) {
  const fields = calls.map(({ name, card }) => {
    const field = element("textarea", { className: "code", rows: 2, onkeydown: submitOnEnter });
    card.append(element("label", {}, `Result of ${name}`, field));
    return field;
  });
  const button = element("button", { className: "primary" }, calls.length > 1 ? "Send results" : "Send result");
  const lock = (locked) => {
    button.hidden = locked;
    for (const field of fields) field.readOnly = locked;
  };
  form.append(button);
  form.onsubmit = async (event) => {
    event.preventDefault();
    const added = calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: fields[index].value }));
    const body = !running && unanswered === form && requestBody(added);
    if (!body) return;
    lock(true);
    $("prompt").focus();
    lock(await takeTurn(body, added));
  };
  unanswered = form;
  if (!$("prompt").value && !$("settings").contains(document.activeElement)) fields[0].focus();
}

async function sendMessage(event) {
  event.preventDefault();
  const text = $("prompt").value;
  const files = attachments;
  sendWhenRead = !running && files.some(({ url }) => !url);
  if (running || sendWhenRead || !(text.trim() || files.length)) return;
  if (unanswered) {
    showError("Send the tool's result first, or start a new chat.");
    unanswered.elements[0].focus();
    return;
  }
  const content = files.map(filePart);
  if (text.trim()) content.push({ type: "text", text });
  const added = [{ role: "user", content }];
  const body = requestBody(added);
  if (!body) return;

  const question = element("article", { className: "user", ariaLabel: "You" }, element("p", {}, text));
  if (files.length) question.prepend(element("div", { className: "files" }, ...files.map(sentPreview)));
  $("prompt").value = "";
  setAttachments([]);
  if (await takeTurn(body, added, question)) return;
  // The user may have begun the next message in the meantime.
  $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
  setAttachments([...files, ...attachments]);
}

function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) event.target.form.requestSubmit();
}

/** A click can put another button under the pointer: Stop for Send, or the next file's ×. */
function ignoreDoubleClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

function stop() {
  sendWhenRead = false;
  running?.abort();
}

// Wiring

$("composer").onsubmit = sendMessage;
$("prompt").onkeydown = submitOnEnter;
$("stop").onclick = stop;
$("key").onchange = showModel;
$("key").onkeydown = confirmKeyOnEnter;
$("key").oninput = () => ($("key-status").textContent = "");
$("chat").onscroll = noteScroll;
resizes.observe($("chat"));
for (const type of ["mousedown", "click"]) document.addEventListener(type, ignoreDoubleClick, { capture: true });
$("new-chat").onclick = () => {
  messages = [];
  unanswered = null;
  sendWhenRead = false;
  $("chat").replaceChildren();
  $("prompt").value = "";
  setAttachments([]);
  showError("");
  $("prompt").focus();
};
$("mode").onchange = () => {
  for (const id in EDITORS) $(`${id}-fields`).hidden = $("mode").value !== id;
};
$("tools").oninput = listToolChoices;
$("schema").oninput = () => readEditor("schema");
$("pick").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = ""; // or picking the same file again would not be a change
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
};
document.addEventListener("paste", (event) => {
  if (!event.target.closest("input, textarea")) $("prompt").focus();
  if (!event.clipboardData.files.length || holdsText(event.clipboardData)) return;
  event.preventDefault();
  attach(event.clipboardData.files);
});
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  document.body.classList.remove("dragging");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};

$("settings").open = !matchMedia("(max-width: 760px)").matches;
listToolChoices();
showModel();
