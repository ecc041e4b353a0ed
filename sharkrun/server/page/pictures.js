// The pictures that wait to go with the next message. Each is a data URL.

import { byId, make, setText } from "./dom.js";

// A larger file is scaled down, since the whole chat is sent with every message.
const MAX_BYTES = 1 << 20;
const MAX_SIDE = 2048;

let waiting = [];

export function startPictures() {
  addEventListener("paste", (event) => {
    // A spreadsheet or a word processor offers a picture of the text that was copied.
    if (!event.clipboardData.getData("text/plain")) attach(event, event.clipboardData.files);
  });
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => attach(event, event.dataTransfer.files));
}

export const hasPictures = () => waiting.length > 0;

export function takePictures() {
  const taken = waiting;
  show([]);
  return taken;
}

export function putBackPictures(pictures) {
  show([...pictures, ...waiting]);
}

export function thumbnail(url) {
  return Object.assign(make("img", "picture"), { src: url, alt: "Your picture" });
}

async function attach(event, files) {
  if (files.length) event.preventDefault();
  for (const file of [...files]) {
    try {
      const url = await read(file);
      show([...waiting, url]);
    } catch {
      setText(byId("notice"), `${file.name} is not a picture that this browser can read.`);
    }
  }
}

async function read(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && /^image\/(jpeg|png|webp|gif|bmp)$/.test(file.type)) {
    const reader = new FileReader();
    return new Promise((resolve, reject) => {
      reader.onload = () => resolve(reader.result);
      reader.onerror = reject;
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(MAX_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(make("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function show(pictures) {
  waiting = pictures;
  const buttons = pictures.map((url, index) => {
    const button = Object.assign(make("button"), { type: "button", title: "Remove this picture" });
    button.ariaLabel = `Remove picture ${index + 1}`;
    button.append(thumbnail(url));
    button.addEventListener("click", () => {
      show(waiting.toSpliced(index, 1));
      byId("prompt").focus();
    });
    return button;
  });
  byId("pictures").replaceChildren(...buttons);
}
