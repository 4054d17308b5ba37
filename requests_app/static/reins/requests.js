import {Feed} from "./feed.js";
import {List} from "./list.js";

const list = new List((rows) => feed.keep(rows));
const feed = new Feed({page: "requests", list: location.search.slice(1)}, (frame) => list.update(frame));
