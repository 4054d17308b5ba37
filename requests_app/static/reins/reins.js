// A client for Reins' websocket. It has no dependencies, so copy it into your front end.
//
//   const reins = new Reins({url: "https://reins.example.com", key: fetchBrowserToken});
//   const generation = reins.generate({messages}, {signal});
//   for await (const delta of generation) show(delta.text);
//   const {status, usage} = await generation.done;

const TRANSIENT_ERRORS = ["connection_lost", "database_unavailable", "shutting_down"];
const MAX_BACKOFF_MS = 5000;
// When a Reins server sends this file, the path before /static/ is that server's REINS_PATH_PREFIX.
const PREFIX = import.meta.url.match(/^https?:\/\/[^/]+(.*)\/static\/reins\/reins\.js/)?.[1] ?? "";

export class ReinsError extends Error {
  constructor({message, code, param = null}) {
    super(message);
    Object.assign(this, {name: "ReinsError", code, param});
  }
}

export class Reins {
  /**
   * `key` is a key or a browser token, or a function that gives a fresh one for each connection. Without it, a staff
   * login is used. `retries` is how many connections in a row may fail before a background request is given up.
   */
  constructor({url = location.origin + PREFIX, key, retries = 20} = {}) {
    this.address = `${String(url).replace(/^http/, "ws").replace(/\/+$/, "")}/ws/v1/generate`;
    Object.assign(this, {key, retries});
  }

  /**
   * Takes a chat or completion body. `signal` aborts the request, which then ends with its text so far. `onQueue` is
   * called with the request's position in the queue, where 1 is next, when that changes, and with null when it leaves.
   */
  generate(body, {signal, onQueue} = {}) {
    return new Generation(this, {body, signal, onQueue});
  }

  /** Streams a live or ended request, from the start or from an earlier generation's `offsets`. */
  attach(id, {offsets, signal, onQueue} = {}) {
    return new Generation(this, {id, offsets, signal, onQueue});
  }
}

/**
 * One request, on a socket of its own. Iterating gives its `delta` frames, and throws if it fails or someone else
 * aborts it. Leaving the loop closes the socket, which aborts the request only if it is a foreground one.
 */
class Generation {
  #deltas = [];
  #received; // the offsets of what has arrived, which may be ahead of what has been read
  #socket = null;
  #failures = 0;
  #isAborted = false;
  #isOver = false;
  #wake = () => {};
  #accept;
  #onQueue;

  constructor(client, {body, id = null, offsets = null, signal, onQueue}) {
    signal?.throwIfAborted();
    this.id = id;
    /** The position in the queue, or null while the request is not known to be queued. */
    this.queuePosition = null;
    this.#onQueue = onQueue;
    this.offsets = this.#received = offsets;
    const accepted = new Promise((resolve) => (this.#accept = resolve));
    const abort = () => this.abort();
    signal?.addEventListener("abort", abort);
    /** Resolves to the `done` frame, or null after `close`. */
    this.done = this.#run(client, body).finally(() => {
      signal?.removeEventListener("abort", abort);
      this.close();
    });
    /** Resolves to the request's id. */
    this.accepted = Promise.race([id ?? accepted, this.done.then(() => this.id)]);
    this.accepted.catch(() => {});
  }

  abort() {
    this.#isAborted = true;
    this.#send(this.id ? {type: "abort", id: this.id} : {type: "abort", ref: 0});
  }

  close() {
    this.#isOver = true;
    this.#socket?.close();
    this.#wake();
  }

  async *[Symbol.asyncIterator]() {
    try {
      while (this.#deltas.length || !this.#isOver) {
        const delta = this.#deltas.shift();
        if (delta) this.offsets = advanced(this.offsets, delta);
        if (delta) yield delta;
        else await new Promise((resolve) => (this.#wake = resolve));
      }
    } finally {
      this.close();
    }
    const done = await this.done;
    if (done?.error) throw new ReinsError(done.error);
  }

  async #run({address, key, retries}, body) {
    while (!this.#isOver) {
      try {
        return await this.#listen(address, typeof key === "function" ? await key() : key, body);
      } catch (error) {
        // With a `key` function, also retry a refused token and a failure of the function: its next call may work.
        const renews = typeof key === "function" && (error.code === "invalid_api_key" || !(error instanceof ReinsError));
        const resumes = this.id && (!body || body.background) && (renews || TRANSIENT_ERRORS.includes(error.code));
        if (!this.#isOver && !(resumes && ++this.#failures <= retries)) throw error;
        this.#socket?.close();
        const backoff = Math.min(MAX_BACKOFF_MS, 100 * 2 ** this.#failures) * (0.5 + Math.random());
        await new Promise((resolve) => setTimeout(resolve, this.#isOver ? 0 : backoff));
      }
    }
    return null;
  }

  #listen(address, key, body) {
    return new Promise((resolve, reject) => {
      if (this.#isOver) return resolve(null);
      const socket = (this.#socket = new WebSocket(address, key ? ["reins.v1", `bearer.${key}`] : ["reins.v1"]));
      socket.onclose = () => reject(new ReinsError({code: "connection_lost", message: "The connection was lost."}));
      socket.onopen = () => {
        const start = this.id ? {type: "attach", id: this.id, offsets: this.#received} : {...body, type: "generate", ref: 0};
        this.#send({...start, queue_updates: true});
        if (this.#isAborted) this.abort();
      };
      socket.onmessage = ({data}) => {
        const frame = JSON.parse(data);
        if (frame.type === "error") return reject(new ReinsError(frame.error));
        this.#failures = 0;
        if (frame.type === "accepted") this.#accept((this.id = frame.id));
        if (frame.type === "done") resolve(frame);
        if (frame.type === "delta") {
          this.#received = advanced(this.#received, frame);
          this.#deltas.push(frame);
          this.#wake();
        }
        this.#move(frame.queue_position ?? null); // a `delta` or a `done` has none, and shows that the wait is over
      };
    });
  }

  #move(position) {
    if (position === this.queuePosition) return;
    this.queuePosition = position;
    this.#onQueue?.(position);
  }

  #send(frame) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(frame));
  }
}

function advanced(offsets, {index, offset, choices = 1}) {
  return Array.from({length: choices}, (_, each) => (each === index ? offset : (offsets?.[each] ?? 0)));
}
