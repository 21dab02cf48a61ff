// Search runs in a worker, which a browser refuses to start from a file. So a page that was opened
// from disk runs the worker's script in a hidden frame, behind as much of `Worker` as search uses.
// Zensical loads a script for this from the internet unless a polyfill's name has "iframe-worker".
if (location.protocol === "file:") {
  window.Worker = class {
    #frame = document.createElement("iframe");
    #loaded;

    constructor(url) {
      this.#frame.style.display = "none";
      document.body.append(this.#frame);
      const scope = this.#frame.contentWindow;
      scope.postMessage = (message) => deliver(this, message);
      const script = scope.document.createElement("script");
      this.#loaded = new Promise((resolve) => (script.onload = () => resolve(scope)));
      script.onerror = (event) => this.onerror?.(event);
      script.src = new URL(url, location.href);
      scope.document.head.append(script);
    }

    postMessage(message) {
      this.#loaded.then((scope) => deliver(scope, message));
    }

    terminate() {
      this.#frame.remove();
    }
  };

  // As between real threads, the receiver gets a copy, and gets it after the sender has returned.
  const deliver = (receiver, message) => {
    const data = structuredClone(message);
    setTimeout(() => receiver.onmessage?.({ data }));
  };
}
