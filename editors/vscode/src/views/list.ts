import * as vscode from "vscode";

/** A view with a flat list of rows. */
export class ListView<Row> implements vscode.TreeDataProvider<Row>, vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChangeTreeData = this.changed.event;
  readonly view: vscode.TreeView<Row>;

  constructor(
    id: string,
    private readonly rows: () => Row[],
    readonly getTreeItem: (row: Row) => vscode.TreeItem,
  ) {
    this.view = vscode.window.createTreeView(id, { treeDataProvider: this });
  }

  getChildren(parent?: Row): Row[] {
    return parent === undefined ? this.rows() : [];
  }

  getParent(): undefined {
    return undefined;
  }

  refresh(): void {
    this.changed.fire();
  }

  dispose(): void {
    this.view.dispose();
  }
}

export function icon(name: string, color?: string): vscode.ThemeIcon {
  return new vscode.ThemeIcon(name, color ? new vscode.ThemeColor(color) : undefined);
}

export const WARNING_COLOR = "list.warningForeground";
