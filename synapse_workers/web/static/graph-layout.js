// Layered graph layout (the Sugiyama method), from left to right: assign columns, order each column by barycenter, and
// assign coordinates. Boxes take the even columns. An edge has a waypoint in each column that it crosses, so it never
// passes through a box and its label has its own space. A cell is a box or a waypoint.

const COLUMN_GAP = 16;
const ROW_GAP = 10;
const SWEEP_COUNT = 8;

const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

/**
 * Position `boxes` and `edges` in place.
 * @param {object[]} boxes Each has `width` and `height`. It gets its center `x` and `y`, and `width` becomes that of
 *   its column. The first box is the start and the last is the end.
 * @param {object[]} edges Each has `from`, `to` and its label's `width` and `height`. It gets `points`, from left to
 *   right, the `label` waypoint, and `reversed`, which is true if it closes a cycle.
 * @returns {{width: number, height: number}} The size of the layout.
 */
export function layOutGraph(boxes, edges) {
  const columns = fillColumns(boxes, edges);
  for (let sweep = 0; sweep < SWEEP_COUNT; sweep++) {
    const side = sweep % 2 ? "right" : "left";
    for (const column of sweep % 2 ? columns.toReversed() : columns) {
      for (const cell of column) cell.targetY = cell[side].length ? mean(cell[side].map(({ y }) => y)) : cell.y;
      column.sort((a, b) => a.targetY - b.targetY);
      packColumn(column);
    }
  }
  for (let sweep = 0; sweep < SWEEP_COUNT; sweep++) columns.forEach(balanceColumn);
  // Balancing leaves most edges slightly sloped. These passes make them horizontal, with few bends.
  columns.filter((_, index) => index % 2 === 0).forEach(alignBoxes);
  columns.filter((_, index) => index % 2 === 1).forEach(alignLabels);

  const cells = columns.flat();
  const top = Math.min(...cells.map((cell) => cell.y - cell.height / 2));
  for (const cell of cells) cell.y -= top;
  let left = 0;
  for (const column of columns) {
    const columnWidth = Math.max(0, ...column.map((cell) => cell.width));
    for (const cell of column) Object.assign(cell, { x: left + columnWidth / 2, width: columnWidth });
    const maxRise = Math.max(0, ...column.flatMap((cell) => cell.right.map(({ y }) => Math.abs(y - cell.y))));
    left += columnWidth + COLUMN_GAP + Math.min(maxRise / 4, 32);
  }
  return { width: left - COLUMN_GAP, height: Math.max(...cells.map((cell) => cell.y + cell.height / 2)) };
}

function fillColumns(boxes, edges) {
  assignColumns(boxes, edges);
  const columns = Array.from({ length: boxes.at(-1).column + 1 }, () => []);
  const addCell = (cell, column) => {
    columns[column].push(Object.assign(cell, { y: 0, left: [], right: [] }));
    return cell;
  };
  for (const box of boxes) addCell(box, box.column);
  for (const edge of edges) {
    const [first, last] = edge.reversed ? [edge.to, edge.from] : [edge.from, edge.to];
    const labelColumn = edge.reversed ? last.column - 1 : first.column + 1;
    edge.points = [first];
    for (let column = first.column + 1; column < last.column; column++) {
      const size = column === labelColumn ? edge : { width: 0, height: 6 };
      edge.points.push(addCell({ width: size.width, height: size.height }, column));
    }
    edge.points.push(last);
    edge.label = edge.points[labelColumn - first.column];
    edge.points.slice(1).forEach((cell, index) => {
      cell.left.push(edge.points[index]);
      edge.points[index].right.push(cell);
    });
  }
  return columns;
}

/** Mark back edges as `reversed` by depth-first search, and then assign columns by longest path. */
function assignColumns(boxes, edges) {
  const outgoing = Map.groupBy(edges, (edge) => edge.from);
  const finished = new Set();
  const path = new Set();
  const visit = (box) => {
    if (finished.has(box)) return;
    path.add(box);
    for (const edge of outgoing.get(box) ?? []) {
      edge.reversed = path.has(edge.to);
      if (!edge.reversed) visit(edge.to);
    }
    path.delete(box);
    finished.add(box);
  };
  boxes.forEach(visit);
  boxes.forEach((box, index) => (box.column = index ? 2 : 0));
  for (const box of [...finished].reverse()) {
    for (const { to, reversed } of outgoing.get(box) ?? []) {
      if (!reversed) to.column = Math.max(to.column, box.column + 2);
    }
  }
  boxes.at(-1).column = Math.max(...boxes.slice(0, -1).map((box) => box.column)) + 2;
}

function balanceColumn(column) {
  for (const cell of column) {
    const sides = [cell.left, cell.right].filter((side) => side.length);
    cell.targetY = sides.length ? mean(sides.map((side) => mean(side.map(({ y }) => y)))) : cell.y;
  }
  packColumn(column);
}

function alignBoxes(column) {
  for (const cell of column) {
    const predecessor = cell.left.length === 1 ? cell.left[0].left[0] : cell;
    cell.targetY = predecessor.right.length === 1 ? predecessor.y : cell.y;
  }
  packColumn(column);
}

/** Align each label with the end of its edge that has fewer edges, if there is space. */
function alignLabels(column) {
  for (const cell of column) {
    const [[predecessor], [successor]] = [cell.left, cell.right];
    cell.targetY = predecessor.right.length <= successor.left.length ? predecessor.y : successor.y;
  }
  packColumn(column);
}

/**
 * Put each cell as close to its `targetY` as possible without overlap. Cells that would overlap are merged into a
 * block and move together (the pool-adjacent-violators algorithm).
 */
function packColumn(column) {
  const blocks = [];
  let usedHeight = 0;
  for (const cell of column) {
    cell.offset = usedHeight + cell.height / 2;
    usedHeight += cell.height + ROW_GAP;
    let block = { cells: [cell], shift: cell.targetY - cell.offset };
    while (blocks.length && blocks.at(-1).shift > block.shift) {
      const cells = [...blocks.pop().cells, ...block.cells];
      block = { cells, shift: mean(cells.map((member) => member.targetY - member.offset)) };
    }
    blocks.push(block);
  }
  for (const { cells, shift } of blocks) for (const cell of cells) cell.y = cell.offset + shift;
}
