export const $ = (selector, within = document) => within.querySelector(selector);
export const fromTemplate = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
