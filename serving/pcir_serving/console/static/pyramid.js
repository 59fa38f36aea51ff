// A slide's pixels, fetched in blocks at the magnification that is being looked at.

const SIDE = 512;
const MAX_CACHED = 160; // A megabyte each.
const MAX_LOADING = 4; // A browser opens six connections, and the rest of the page needs some.
const RETRY_MS = 5000;

export class Pyramid {
  #blocks = new Map(); // Bitmaps, the least recently drawn first.
  #loading = new Set();
  #failedAt = new Map();
  #closed = new AbortController();

  /** `read(box, size, signal)` gives a bitmap. `onLoad` is called after each, with any error. */
  constructor({ width, height }, read, onLoad) {
    Object.assign(this, { width, height, read, onLoad });
    this.top = Math.max(0, Math.ceil(Math.log2(Math.max(width, height) / SIDE)));
  }

  /** Whether all that was last drawn had arrived. */
  get isLoaded() {
    return this.#loading.size === 0;
  }

  close() {
    this.#closed.abort();
    for (const bitmap of this.#blocks.values()) bitmap.close();
    this.#blocks.clear();
  }

  /** Draws what it has of a box, coarse under fine, and fetches the rest from the centre outward. */
  draw(context, view, devicePixels) {
    const finest = Math.min(this.top, Math.max(0, Math.floor(0.3 - Math.log2(devicePixels))));
    const missing = [];
    for (let level = this.top; level >= finest; level--) {
      for (const block of this.#cover(view, level)) {
        const bitmap = this.#blocks.get(block.name);
        if (bitmap) {
          this.#blocks.delete(block.name);
          this.#blocks.set(block.name, bitmap);
          context.drawImage(bitmap, block.x, block.y, block.width, block.height);
        } else if (level === finest || level === this.top) missing.push(block);
      }
    }
    const distance = ({ x, y, width, height }) =>
      Math.hypot(2 * (x - view.x) + width - view.width, 2 * (y - view.y) + height - view.height);
    for (const block of missing.sort((a, b) => b.level - a.level || distance(a) - distance(b))) {
      const isWaiting = Date.now() - (this.#failedAt.get(block.name) ?? 0) < RETRY_MS;
      if (this.#loading.size < MAX_LOADING && !this.#loading.has(block.name) && !isWaiting) {
        this.#load(block);
      }
    }
  }

  /** Draws the whole slide at its coarsest. */
  drawOverview(context) {
    const bitmap = this.#blocks.get(`${this.top}/0/0`);
    if (bitmap) context.drawImage(bitmap, 0, 0, this.width, this.height);
  }

  *#cover(view, level) {
    const step = SIDE * 2 ** level;
    const first = (start) => Math.max(0, Math.floor(start / step)) * step;
    for (let y = first(view.y); y < Math.min(this.height, view.y + view.height); y += step) {
      for (let x = first(view.x); x < Math.min(this.width, view.x + view.width); x += step) {
        const [width, height] = [Math.min(step, this.width - x), Math.min(step, this.height - y)];
        yield { name: `${level}/${x}/${y}`, level, x, y, width, height };
      }
    }
  }

  async #load(block) {
    const { signal } = this.#closed;
    const size = Math.ceil(Math.max(block.width, block.height) / 2 ** block.level);
    let failure = null;
    this.#loading.add(block.name);
    try {
      this.#blocks.set(block.name, await this.read(block, size, signal));
    } catch (error) {
      this.#failedAt.set(block.name, Date.now());
      failure = error;
    }
    this.#loading.delete(block.name);
    if (signal.aborted) return;
    if (this.#blocks.size > MAX_CACHED) {
      const [[name, bitmap]] = this.#blocks;
      bitmap.close();
      this.#blocks.delete(name);
    }
    this.onLoad(failure);
  }
}
